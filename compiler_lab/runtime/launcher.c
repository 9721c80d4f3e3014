/* Launches a kernel through the CUDA driver at little more than the driver's own cost. cuda.py explains it. */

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

static PyMethodDef methods[] = {{"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1, methods};

PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }
