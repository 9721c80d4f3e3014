/* Where tensors lie in memory. addresses.py has the same functions in Python. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

/* From PyTorch's stable C interface. A handle is the address of a pointer to the tensor's implementation. */
static int32_t (*get_data_ptr)(void *, char **), (*get_storage_offset)(void *, int64_t *);
static int32_t (*get_dtype)(void *, int32_t *), (*get_storage_size)(void *, int64_t *);
static size_t (*element_size)(int32_t);
static PyTypeObject *tensor_type;
static Py_ssize_t handle_offset;

#define HANDLE(tensor) ((char *)(tensor) + handle_offset)

/* of(values: tuple, positions: list) */
static PyObject *of(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    Py_ssize_t count = PyList_Size(arguments[1]);
    PyObject *result = count < 0 ? NULL : PyBytes_FromStringAndSize(NULL, count * sizeof(char *));
    for (Py_ssize_t n = 0; result != NULL && n < count; n++) {
        PyObject *value = PyTuple_GetItem(arguments[0], PyLong_AsSsize_t(PyList_GET_ITEM(arguments[1], n)));
        char *address;
        if (value == NULL || !PyObject_TypeCheck(value, tensor_type) || get_data_ptr(HANDLE(value), &address)) {
            Py_DECREF(result);
            return PyErr_Format(PyExc_TypeError, "a value has no address");
        }
        memcpy(PyBytes_AS_STRING(result) + n * sizeof(char *), &address, sizeof(char *));
    }
    return result;
}

typedef struct {
    uintptr_t start;
    int64_t bytes;
} Span;

static int compare(const void *a, const void *b) {
    uintptr_t first = ((const Span *)a)->start, second = ((const Span *)b)->start;
    return (first > second) - (first < second);
}

static PyObject *may_share_memory(PyObject *module, PyObject *values) {
    Py_ssize_t size = PyTuple_Size(values), count = 0;
    if (size < 0) return NULL;
    Span *spans = PyMem_New(Span, size);
    if (spans == NULL) return PyErr_NoMemory();
    int may = 0;
    for (Py_ssize_t n = 0; n < size && !may; n++) {
        PyObject *value = PyTuple_GET_ITEM(values, n);
        if (!PyObject_TypeCheck(value, tensor_type)) continue;
        char *address;
        int64_t offset, bytes;
        int32_t dtype;
        may = get_data_ptr(HANDLE(value), &address) || get_storage_offset(HANDLE(value), &offset) ||
              get_dtype(HANDLE(value), &dtype) || get_storage_size(HANDLE(value), &bytes);
        if (!may && address != NULL) spans[count++] = (Span){(uintptr_t)address - offset * element_size(dtype), bytes};
    }
    qsort(spans, count, sizeof *spans, compare);
    for (Py_ssize_t n = 1; n < count; n++) may |= spans[n].start < spans[n - 1].start + spans[n - 1].bytes;
    PyMem_Free(spans);
    return PyBool_FromLong(may);
}

static PyObject *connect_to_torch(PyObject *module, PyObject *facts) {
    void *pointers[] = {&get_data_ptr, &get_storage_offset, &get_dtype, &element_size, &get_storage_size, &tensor_type};
    for (int n = 0; n < 6; n++) *(void **)pointers[n] = PyLong_AsVoidPtr(PyTuple_GET_ITEM(facts, n));
    handle_offset = PyLong_AsSsize_t(PyTuple_GET_ITEM(facts, 6));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"of", (PyCFunction)(void (*)(void))of, METH_FASTCALL, NULL},
    {"may_share_memory", may_share_memory, METH_O, NULL},
    {"connect_to_torch", connect_to_torch, METH_O, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "addresses", NULL, -1, methods};

PyMODINIT_FUNC PyInit_addresses(void) { return PyModule_Create(&definition); }
