/* Checks guards without Python's interpreter. guard_machine.py writes the program, and explains it. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

enum {
    ITEM, ATTRIBUTE, METHOD, CALL,
    HOLDS, IS, TYPE, LACKS, LENGTH, EMPTY, EQUALS, DISTINCT,
    SIZES, STRIDES, DTYPE, DEVICE, REQUIRES_GRAD, IS_LAZY,
    SAME_SIZES, SAME_STRIDES,
    RECALL, REMEMBER, RETURN
};

/* From PyTorch's stable C interface. A handle is the address of a pointer to the tensor's implementation. */
static int32_t (*get_dim)(void *, int64_t *), (*get_sizes)(void *, int64_t **), (*get_strides)(void *, int64_t **);
static int32_t (*get_layout)(void *, int32_t *), (*get_device_type)(void *, int32_t *);
static int32_t (*get_device_index)(void *, int32_t *), (*get_dtype)(void *, int32_t *);
static int32_t (*get_data_ptr)(void *, void **), (*get_numel)(void *, int64_t *);
static _Bool (*requires_grad)(void *implementation), (*is_neg)(void *handle); /* From its C++, or else NULL. */
static Py_ssize_t handle_offset; /* Where that pointer lies in a tensor's Python object. */

#define META 14 /* PyTorch's number for that type of device. */
#define HANDLE(tensor) ((char *)(tensor) + handle_offset)

static int is_laid_out(void *tensor, int operation, const int64_t *expected, int64_t rank) {
    int32_t layout;
    int64_t dim, *numbers;
    if (get_layout(tensor, &layout) || layout != 0 || get_dim(tensor, &dim) || dim != rank) return 0;
    if ((operation == SIZES ? get_sizes : get_strides)(tensor, &numbers)) return 0;
    for (int64_t n = 0; n < rank; n++) {
        if (numbers[n] != expected[n]) return 0;
    }
    return 1;
}

static int is_on(void *tensor, int64_t type, int64_t index) {
    int32_t its_type, its_index;
    if (get_device_type(tensor, &its_type) || get_device_index(tensor, &its_index)) return 0;
    return its_type == type && its_index == index;
}

static int lacks_memory(void *tensor) {
    void *address;
    int64_t count;
    if (get_data_ptr(tensor, &address)) return 1;
    return !address && !is_on(tensor, META, -1) && (get_numel(tensor, &count) || count);
}

/* Takes over the reference, which may be NULL. */
static int is_true(PyObject *answer) {
    int holds = answer != NULL && PyObject_IsTrue(answer) == 1;
    Py_XDECREF(answer);
    return holds;
}

static int is_surely_same(PyObject *a, PyObject *b) {
    if (a == b) return 1;
    if (!PyTuple_CheckExact(a) || !PyTuple_CheckExact(b) || PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return 0;
    for (Py_ssize_t n = 0; n < PyTuple_GET_SIZE(a); n++) {
        if (!is_surely_same(PyTuple_GET_ITEM(a, n), PyTuple_GET_ITEM(b, n))) return 0;
    }
    return 1;
}

static int are_distinct(PyObject **objects, size_t count) {
    size_t slots = 16, placed = 0;
    while (slots < 4 * count) slots *= 2;
    PyObject **table = PyMem_Calloc(slots, sizeof(PyObject *));
    for (; table != NULL && placed < count; placed++) {
        size_t slot = ((uintptr_t)objects[placed] * UINT64_C(0x9E3779B97F4A7C15) >> 32) & (slots - 1);
        while (table[slot] != NULL && table[slot] != objects[placed]) slot = (slot + 1) & (slots - 1);
        if (table[slot] != NULL) break;
        table[slot] = objects[placed];
    }
    PyMem_Free(table);
    return placed == count;
}

/* A dictionary's version is never zero, and is never the same again once the dictionary has changed or gone. */
#if PY_VERSION_HEX < 0x030C0000
static void start_watching(void) {}
static int watch(PyObject *dict) { return 1; }
static int64_t version_of(PyObject *dict) { return ((PyDictObject *)dict)->ma_version_tag; }
#else
#define COUNTERS 16381 /* Dictionaries that share one only seem to change more often. */
static int64_t changes[COUNTERS], fillings; /* The latter, of any that was empty, count as a change to all. */
static int watcher = -1;

static int count_change(PyDict_WatchEvent event, PyObject *dict, PyObject *key, PyObject *value) {
    changes[(uintptr_t)dict % COUNTERS]++;
    fillings += PyDict_GET_SIZE(dict) == 0 && event != PyDict_EVENT_DEALLOCATED;
    return 0;
}

static void start_watching(void) {
    if (watcher < 0 && (watcher = PyDict_AddWatcher(count_change)) < 0) PyErr_Clear(); /* Python has only eight. */
}

/* Python 3.13 may set an attribute whose value lies inside its object without telling the watchers. */
static int watch(PyObject *dict) {
    if (PY_MINOR_VERSION == 13 && ((PyDictObject *)dict)->ma_values != NULL) return 0;
    return watcher >= 0 && PyDict_Watch(watcher, dict) == 0;
}

static int64_t version_of(PyObject *dict) { return 1 + fillings + changes[(uintptr_t)dict % COUNTERS]; }
#endif

static int is_watched_table(PyObject *x) { return (PyDict_CheckExact(x) || PyODict_CheckExact(x)) && watch(x); }

/* The operands of RECALL. The values are borrowed from the dictionary, and NULL where nothing later reads them. */
typedef struct {
    int64_t operand, words_to_skip, count, dict, version, values[];
} Memory;

/* An operand counts the values from zero upwards, and the constants from -1 downwards. */
#define VALUE(operand) ((operand) < 0 ? PyTuple_GET_ITEM(constants, ~(operand)) : values[operand])
#define OPERAND(n) VALUE(at[n])

/* Returns the result, or NULL if a guard fails or raises. `*count` says how many values there are to release. */
static PyObject *run(int64_t *at, PyObject *constants, PyObject **values, Py_ssize_t *count) {
    Memory *memory = NULL;
    int64_t version = 0;
    for (;; at += 2 + at[1]) {
        PyObject *made;
        switch (at[0]) {
        case ITEM:
            if (!PyDict_CheckExact(OPERAND(2))) made = PyObject_GetItem(OPERAND(2), OPERAND(3));
            else made = Py_XNewRef(PyDict_GetItemWithError(OPERAND(2), OPERAND(3)));
            break;
        case ATTRIBUTE:
            made = PyObject_GetAttr(OPERAND(2), OPERAND(3));
            break;
        case METHOD:
            made = PyObject_CallMethodNoArgs(OPERAND(2), OPERAND(3));
            break;
        case CALL:
        case HOLDS: {
            PyObject **arguments = values + *count; /* There is room for them past the last value. */
            for (int64_t n = 1; n < at[1]; n++) arguments[n - 1] = OPERAND(2 + n);
            made = PyObject_Vectorcall(OPERAND(2), arguments, at[1] - 1, NULL);
            if (at[0] == CALL) break;
            if (!is_true(made)) return NULL;
            continue;
        }
        case IS:
            if (OPERAND(2) != OPERAND(3)) return NULL;
            continue;
        case TYPE:
            if ((PyObject *)Py_TYPE(OPERAND(2)) != OPERAND(3)) return NULL;
            continue;
        case LACKS:
            if (PySequence_Contains(OPERAND(2), OPERAND(3))) return NULL;
            continue;
        case LENGTH:
            if (PyObject_Length(OPERAND(2)) != at[3]) return NULL;
            if (version && !is_watched_table(OPERAND(2))) version = 0;
            continue;
        case EMPTY:
            if (PyObject_IsTrue(OPERAND(2))) return NULL;
            if (version && !is_watched_table(OPERAND(2))) version = 0;
            continue;
        case EQUALS:
            if (is_surely_same(OPERAND(2), OPERAND(3))) continue;
            if (!is_true(PyObject_CallFunctionObjArgs(OPERAND(4), OPERAND(2), OPERAND(3), NULL))) return NULL;
            continue;
        case DISTINCT:
            for (int64_t n = 0; n < at[1]; n++) values[*count + n] = OPERAND(2 + n);
            if (!are_distinct(values + *count, at[1])) return NULL;
            continue;
        case SIZES:
        case STRIDES:
            if (!is_laid_out(HANDLE(OPERAND(2)), at[0], at + 3, at[1] - 1)) return NULL;
            continue;
        case SAME_SIZES:
        case SAME_STRIDES: {
            int64_t rank, *numbers;
            void *other = HANDLE(OPERAND(3));
            if (get_dim(other, &rank) || (at[0] == SAME_SIZES ? get_sizes : get_strides)(other, &numbers)) return NULL;
            if (!is_laid_out(HANDLE(OPERAND(2)), at[0] == SAME_SIZES ? SIZES : STRIDES, numbers, rank)) return NULL;
            continue;
        }
        case DTYPE: {
            int32_t dtype;
            if (get_dtype(HANDLE(OPERAND(2)), &dtype) || dtype != at[3]) return NULL;
            continue;
        }
        case DEVICE:
            if (!is_on(HANDLE(OPERAND(2)), at[3], at[4])) return NULL;
            continue;
        case REQUIRES_GRAD:
            if (requires_grad(*(void **)HANDLE(OPERAND(2))) != at[3]) return NULL;
            continue;
        case IS_LAZY:
            if ((is_neg(HANDLE(OPERAND(2))) || lacks_memory(HANDLE(OPERAND(2)))) != at[3]) return NULL;
            continue;
        case RECALL: {
            PyObject *dict = OPERAND(2);
            memory = (Memory *)(at + 2);
            if (memory->dict != (intptr_t)dict || !PyDict_CheckExact(dict) || memory->version != version_of(dict)) {
                version = PyDict_CheckExact(dict) && watch(dict) ? version_of(dict) : 0;
                continue;
            }
            for (int64_t n = 0; n < memory->count; n++) values[(*count)++] = Py_XNewRef((PyObject *)memory->values[n]);
            at += 2 + at[1] + memory->words_to_skip; /* To its REMEMBER, which the loop steps over. */
            continue;
        }
        case REMEMBER: /* For each value, whether it is read later. */
            memory->dict = (intptr_t)VALUE(memory->operand);
            memory->version = version;
            version = 0;
            for (int64_t n = 0; n < at[1]; n++) memory->values[n] = at[2 + n] * (intptr_t)values[*count - at[1] + n];
            continue;
        default:
            made = PyTuple_New(at[1]);
            for (int64_t n = 0; made && n < at[1]; n++) PyTuple_SET_ITEM(made, n, Py_NewRef(OPERAND(2 + n)));
            return made;
        }
        if (made == NULL) return NULL;
        values[(*count)++] = made;
    }
}

/* check(program, constants, room, *inputs) */
static PyObject *check(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    PyObject **values = PyMem_Malloc(PyLong_AsSsize_t(arguments[2]) * sizeof(PyObject *));
    if (values == NULL) return PyErr_NoMemory();
    Py_ssize_t count = 0;
    for (; count < given - 3; count++) values[count] = Py_NewRef(arguments[3 + count]);
    PyObject *result = run((int64_t *)PyByteArray_AS_STRING(arguments[0]), arguments[1], values, &count);
    while (count) Py_XDECREF(values[--count]);
    PyMem_Free(values);
    if (result != NULL || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))) return result;
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *connect_to_torch(PyObject *module, PyObject *addresses) {
    void *functions[] = {&get_dim,          &get_sizes, &get_strides,   &get_layout, &get_device_type,
                         &get_device_index, &get_dtype, &get_data_ptr,  &get_numel,  &requires_grad,
                         &is_neg};
    for (int n = 0; n < 11; n++) *(void **)functions[n] = PyLong_AsVoidPtr(PyTuple_GET_ITEM(addresses, n));
    handle_offset = PyLong_AsSsize_t(PyTuple_GET_ITEM(addresses, 11));
    start_watching();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"check", (PyCFunction)(void (*)(void))check, METH_FASTCALL, NULL},
    {"connect_to_torch", connect_to_torch, METH_O, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "guard_machine", NULL, -1, methods};

PyMODINIT_FUNC PyInit_guard_machine(void) { return PyModule_Create(&definition); }
