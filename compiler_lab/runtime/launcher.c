/* Launches kernels through the CUDA driver at little more than its own cost. See cuda.py and kernel_graph.py. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

#define MOST_PARAMETERS 256

typedef int (*LaunchKernel)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                            unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **parameters,
                            void **extra);

typedef struct {
    int64_t launch_kernel, function, threads, shared_bytes, pointers, parameters;
} Kernel;

/* launch(kernel, current_stream, slowly, *addresses, *sizes, programs). Whatever is unusual goes to `slowly`. */
static PyObject *launch(PyObject *module, PyObject *const *given, Py_ssize_t count) {
    const Kernel *kernel = (const Kernel *)PyBytes_AS_STRING(given[0]);
    PyObject *const *arguments = given + 3;
    Py_ssize_t own = count - 4; /* Triton's parameters come after these, and are zero. */
    if (own >= 0 && own <= kernel->parameters && kernel->parameters <= MOST_PARAMETERS) {
        int64_t values[MOST_PARAMETERS], low_bits = 0;
        void *parameters[MOST_PARAMETERS];
        for (Py_ssize_t n = 0; n < kernel->parameters; n++) {
            values[n] = n < own ? PyLong_AsLongLong(arguments[n]) : 0;
            parameters[n] = &values[n];
            if (n < kernel->pointers) low_bits |= values[n] & 15;
        }
        int64_t programs = PyLong_AsLongLong(arguments[own]);
        if (PyErr_Occurred()) return NULL;
        if (!low_bits && 0 < programs && programs <= INT32_MAX) {
            PyObject *handle = PyObject_CallNoArgs(given[1]);
            if (handle == NULL) return NULL;
            void *stream = PyLong_AsVoidPtr(handle);
            Py_DECREF(handle);
            int status;
            Py_BEGIN_ALLOW_THREADS /* The driver waits when its queue is full. */
            status = ((LaunchKernel)kernel->launch_kernel)((void *)kernel->function, programs, 1, 1, kernel->threads, 1,
                                                           1, kernel->shared_bytes, stream, parameters, NULL);
            Py_END_ALLOW_THREADS
            if (status == 0) Py_RETURN_NONE;
        }
    }
    return PyObject_Vectorcall(given[2], arguments, count - 3, NULL);
}

typedef struct {
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    int64_t **parameters;
    void *extra, *handle;
    int64_t pointers, arguments;
} Node;

typedef struct {
    int (*set_parameters)(void *graph, void *handle, const Node *node);
    int (*launch)(void *graph, void *stream);
    int (*is_capturing)(void *stream, int *status);
    void *runnable;
    Node *nodes;
    int64_t count;
} Graph;

/* `source` has a slot and a constant for each argument of each node, and then for its number of programs. */
static int patch(const Graph *graph, const int64_t *source, const int64_t *given) {
    for (Node *node = graph->nodes; node < graph->nodes + graph->count; node++, source += 2) {
        int64_t changes = 0, low_bits = 0;
        for (int64_t n = 0; n < node->arguments; n++, source += 2) {
            int64_t value = given[source[0]] + source[1];
            changes |= value ^ *node->parameters[n];
            *node->parameters[n] = value;
            if (n < node->pointers) low_bits |= value & 15;
        }
        int64_t programs = given[source[0]] + source[1];
        if (!changes && programs && programs == node->grid[0]) continue;
        node->grid[0] = programs;
        if (low_bits || programs < 1 || programs > INT32_MAX || graph->set_parameters(graph->runnable, node->handle, node)) {
            node->grid[0] = 0; /* So that the next call does not take it for patched. */
            return 0;
        }
    }
    return 1;
}

/* replay(graph, sources, given, stream). If it returns False, nothing was launched. */
static PyObject *replay(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    const Graph *graph = (const Graph *)PyBytes_AS_STRING(arguments[0]);
    const int64_t *sources = (int64_t *)PyBytes_AS_STRING(arguments[1]), *given = (int64_t *)PyBytes_AS_STRING(arguments[2]);
    void *stream = PyLong_AsVoidPtr(arguments[3]);
    int status, has_run;
    Py_BEGIN_ALLOW_THREADS
    has_run = !graph->is_capturing(stream, &status) && !status && patch(graph, sources, given) &&
              !graph->launch(graph->runnable, stream);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(has_run);
}

static PyMethodDef methods[] = {
    {"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL, NULL},
    {"replay", (PyCFunction)(void (*)(void))replay, METH_FASTCALL, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1, methods};

PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }
