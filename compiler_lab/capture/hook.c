/* The frame evaluation hook of PEP 523. While a thread is inside `call`, CPython offers us each Python function
 * that the thread is about to run. hook.py explains the protocol. */

#define Py_BUILD_CORE_MODULE
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#define OBJECT(reference) PyStackRef_AsPyObjectBorrow(reference)
#else
#include <internal/pycore_frame.h>
#define OBJECT(reference) ((PyObject *)(reference))
#endif

#if PY_VERSION_HEX >= 0x030C0000
#define FUNCTION(frame) OBJECT((frame)->f_funcobj)
#else
#define FUNCTION(frame) OBJECT((frame)->f_func)
#endif

/* While a hook is installed, Python calls use the C stack. Past this depth the hook steps aside. */
#define DEEPEST 200

static _Thread_local PyObject *chooser; /* NULL where the hook is off. The caller of `call` owns it. */
static _Thread_local int depth;
static int threads; /* How many have the hook on. It is installed only while some do. */
static _PyFrameEvalFunction previous;
static PyObject *as_is, *as_is_unhooked;

static PyObject *evaluate(PyThreadState *thread, struct _PyInterpreterFrame *frame, int throwing);

static PyObject *swap_chooser(PyObject *next) {
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    _PyFrameEvalFunction current = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    PyObject *old = chooser;
    chooser = next;
    threads += (next != NULL) - (old != NULL);
    if (threads == 1 && old == NULL && next != NULL && current != evaluate) {
        previous = current;
        _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate);
    } else if (threads == 0 && current == evaluate) {
        _PyInterpreterState_SetEvalFrameFunc(interpreter, previous);
    }
    return old;
}

/* runner(function, *parameters) */
static PyObject *run_instead(PyObject *runner, struct _PyInterpreterFrame *frame, PyCodeObject *code) {
    int count = code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
                !!(code->co_flags & CO_VARKEYWORDS);
    PyObject *arguments = PyTuple_New(count + 1);
    if (arguments == NULL) return NULL;
    PyTuple_SET_ITEM(arguments, 0, Py_NewRef(FUNCTION(frame)));
    for (int i = 0; i < count; i++) PyTuple_SET_ITEM(arguments, i + 1, Py_NewRef(OBJECT(frame->localsplus[i])));
    PyObject *result = PyObject_CallObject(runner, arguments);
    Py_DECREF(arguments);
    return result;
}

/* From Python 3.12 the evaluator must pop the frame, and no public function does that. Throwing an exception
 * into a frame that has not begun makes CPython pop it without running any of it. */
static void discard(PyThreadState *thread, struct _PyInterpreterFrame *frame) {
#if PY_VERSION_HEX >= 0x030C0000
    PyObject *pending = PyErr_GetRaisedException();
    PyErr_SetNone(PyExc_GeneratorExit);
    Py_XDECREF(_PyEval_EvalFrameDefault(thread, frame, 1));
    PyErr_SetRaisedException(pending);
#endif
}

static PyObject *evaluate(PyThreadState *thread, struct _PyInterpreterFrame *frame, int throwing) {
    PyObject *mine = chooser, *function = FUNCTION(frame);
    if (mine == NULL || throwing || thread->tracing || function == NULL || !PyFunction_Check(function))
        return previous(thread, frame, throwing);
    PyCodeObject *code = (PyCodeObject *)PyFunction_GET_CODE(function);
    if (!(code->co_flags & CO_OPTIMIZED) || code->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR))
        return previous(thread, frame, throwing);

    swap_chooser(NULL);
    PyObject *result = depth < DEEPEST ? PyObject_CallOneArg(mine, function) : Py_NewRef(as_is_unhooked);
    if (result != NULL && result != as_is && result != as_is_unhooked)
        Py_SETREF(result, run_instead(result, frame, code));
    if (result == as_is || result == as_is_unhooked) {
        swap_chooser(result == as_is ? mine : NULL);
        Py_DECREF(result);
        depth++;
        result = previous(thread, frame, 0);
        depth--;
    } else {
        discard(thread, frame);
    }
    swap_chooser(mine);
    return result;
}

/* call(chooser, function, *args, **kwargs) */
static PyObject *call(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    if (count < 2) return PyErr_Format(PyExc_TypeError, "call() needs a chooser and a function");
    PyObject *outer = swap_chooser(args[0]);
    PyObject *result = PyObject_Vectorcall(args[1], args + 2, count - 2, keywords);
    swap_chooser(outer);
    return result;
}

static PyObject *set_verdicts(PyObject *module, PyObject *args) {
    if (!PyArg_ParseTuple(args, "OO", &as_is, &as_is_unhooked)) return NULL;
    Py_INCREF(as_is);
    Py_INCREF(as_is_unhooked);
    Py_RETURN_NONE;
}

static PyObject *is_installed(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == evaluate);
}

static PyMethodDef methods[] = {
    {"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"set_verdicts", set_verdicts, METH_VARARGS, NULL},
    {"is_installed", is_installed, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "frame_hook", NULL, -1, methods};

PyMODINIT_FUNC PyInit_frame_hook(void) { return PyModule_Create(&definition); }
