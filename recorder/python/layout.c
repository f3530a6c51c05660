// Prints one row of layouts.tsv for the CPython whose headers it is compiled against:
//     cc -I"$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" layout.c
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <stdio.h>

#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define ABSENT -1L
#define AT(type, field) (long)offsetof(type, field)

int main(void) {
    long row[] = {
        PY_MINOR_VERSION,
        AT(_PyRuntimeState, interpreters.main),
#if PY_MINOR_VERSION == 10
        AT(PyInterpreterState, tstate_head),
        AT(PyInterpreterState, tstate_next_unique_id),
#else
        AT(PyInterpreterState, threads.head),
        AT(PyInterpreterState, threads.next_unique_id),
#endif
        AT(PyInterpreterState, gc.collecting),
        AT(PyThreadState, next),
        AT(PyThreadState, thread_id),
#if PY_MINOR_VERSION == 10
        AT(PyThreadState, frame), ABSENT,
        AT(PyFrameObject, f_back), AT(PyFrameObject, f_code), AT(PyFrameObject, f_lasti),
#elif PY_MINOR_VERSION <= 12
        AT(PyThreadState, cframe), AT(_PyCFrame, current_frame),
        AT(_PyInterpreterFrame, previous), AT(_PyInterpreterFrame, f_code),
        AT(_PyInterpreterFrame, prev_instr),
#else
        AT(PyThreadState, current_frame), ABSENT,
        AT(_PyInterpreterFrame, previous), AT(_PyInterpreterFrame, f_executable),
        AT(_PyInterpreterFrame, instr_ptr),
#endif
#if PY_MINOR_VERSION >= 12
        AT(_PyInterpreterFrame, owner),
#else
        ABSENT,
#endif
        AT(PyCodeObject, co_name),
#if PY_MINOR_VERSION >= 11
        AT(PyCodeObject, co_qualname),
#else
        AT(PyCodeObject, co_name),
#endif
        AT(PyCodeObject, co_filename),
        AT(PyCodeObject, co_linetable),
        AT(PyCodeObject, co_firstlineno),
#if PY_MINOR_VERSION >= 11
        AT(PyCodeObject, _co_firsttraceable), AT(PyCodeObject, co_code_adaptive),
#else
        ABSENT, ABSENT,
#endif
        sizeof(PyASCIIObject),
        sizeof(PyCompactUnicodeObject),
    };
    // What the probes take to be the same in every version.
    _Static_assert(offsetof(PyObject, ob_type) == 8, "ob_type");
    _Static_assert(offsetof(PyVarObject, ob_size) == 16, "ob_size");
    _Static_assert(offsetof(PyBytesObject, ob_sval) == 32, "ob_sval");
    _Static_assert(offsetof(PyASCIIObject, length) == 16, "length");
    _Static_assert(offsetof(PyASCIIObject, state) == 32, "state");
    _Static_assert(offsetof(PyTypeObject, tp_dealloc) == 48, "tp_dealloc");
#if PY_MINOR_VERSION >= 12
    _Static_assert(FRAME_OWNED_BY_FRAME_OBJECT == 2, "owners from 3 up are the interpreter's own");
#endif
    for (size_t i = 0; i < sizeof row / sizeof *row; i++)
        printf(i ? "\t%ld" : "%ld", row[i]);
    puts("");
}
