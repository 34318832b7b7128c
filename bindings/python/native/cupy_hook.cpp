// CuPy's allocator of device memory, for a request that succeeds with no memory hook watching. Any
// other goes to _cupy_memory.py. The caller of each function holds the GIL.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <memory>
#include <vector>

#include "internal.h"

// From Python's stable ABI, so that one build serves every version and needs no headers.
extern "C" {
struct PyObject;
struct PyMethodDef {
    const char *name;
    PyObject *(*function)(PyObject *self, PyObject *argument);
    int flags;
    const char *doc;
};
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *self, PyObject *module);
PyObject *PyCapsule_New(void *, const char *name, void (*destroy)(PyObject *));
void *PyCapsule_GetPointer(PyObject *, const char *name);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyObject_GetAttr(PyObject *, PyObject *);
PyObject *PyObject_GetAttrString(PyObject *, const char *);
PyObject *PyUnicode_InternFromString(const char *);
PyObject *PyLong_FromSize_t(size_t);
PyObject *PyLong_FromLong(long);
PyObject *PyNumber_Index(PyObject *);
PyObject *PyErr_Occurred();
size_t PyLong_AsSize_t(PyObject *);
int PyCapsule_IsValid(PyObject *, const char *name);
int Py_IsInitialized();
void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *);
void PyErr_Fetch(PyObject **, PyObject **, PyObject **);
void PyErr_Restore(PyObject *, PyObject *, PyObject *);
void PyErr_WriteUnraisable(PyObject *);
void *PyEval_SaveThread();
void PyEval_RestoreThread(void *);
}

namespace {

constexpr int METH_O = 8;
constexpr size_t UNIT = 512, DEVICES = 256;

// Beside the C library's statuses: the request would exceed CuPy's own limit.
constexpr int OVER_LIMIT = -1;

// It tells the owners of these blocks from other capsules.
constexpr char CAPSULE[] = "stratapool block";

// At exit, Python ends a daemon thread that asks for the GIL, and its stack unwinds without it.
using Object = std::unique_ptr<PyObject, decltype([](PyObject *it) {
                                   if (Py_IsInitialized()) Py_DecRef(it);
                               })>;

// Null, with the exception set, if an argument is null or the call fails.
template <class... Arguments>
Object call(PyObject *function, const Arguments &...arguments) {
    if (!(arguments && ...)) return nullptr;
    return Object(PyObject_CallFunctionObjArgs(function, arguments.get()..., nullptr));
}

Object number(size_t value) { return Object(PyLong_FromSize_t(value)); }

// The attributes of _cupy_memory.py that have these names. They are kept for good.
struct {
    PyObject *get_device, *get_current_stream, *UnownedMemory, *MemoryPointer;
    PyObject *allocate_slowly, *tell_of_free;
} python;
PyObject *ptr_name;

// As `Account` there.
struct Account {
    std::atomic<size_t> used_bytes;
    // It is 0 until Python has looked for a limit.
    std::atomic<size_t> most_bytes;
} accounts[DEVICES];

struct Block {
    void *pointer;
    size_t size, device;
    stratapool_stream home;
    // CuPy destroys a stream with its last reference. The collector cannot see these, so it never
    // finalises a stream before the stream's blocks.
    Object stream;
    std::vector<Object> users{};
    // CuPy's hooks know a block by the address of its memory object.
    size_t id = 0;
};

void tell_of_free(const Block &block, bool is_done) {
    if (!Py_IsInitialized()) return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    call(python.tell_of_free, number(is_done), number(block.device), number(block.size),
         number(size_t(block.pointer)), number(block.id));
    if (PyErr_Occurred()) PyErr_WriteUnraisable(python.tell_of_free);
    PyErr_Restore(type, value, traceback);
}

// How many threads have memory hooks.
std::atomic<int> watchers;

void release(PyObject *capsule) {
    const std::unique_ptr<Block> block(
        static_cast<Block *>(PyCapsule_GetPointer(capsule, CAPSULE)));
    if (watchers) tell_of_free(*block, false);
    // A lost context fails every free, so only the first failure is printed.
    static std::atomic_flag has_warned;
    if (stratapool_free_device(block->pointer, block->home) && !has_warned.test_and_set()) {
        std::fprintf(stderr, "stratapool: an array's memory will not be reused: %s\n",
                     stratapool_last_error());
    }
    accounts[block->device].used_bytes -= block->size;
    if (watchers) tell_of_free(*block, true);
}

// Returns a MemoryPointer. Otherwise it returns null, and either an exception is set or `status`
// says why.
PyObject *attempt(size_t requested, int &status) {
    status = STRATAPOOL_STATUS_OK;
    const Object device = call(python.get_device);
    Object stream = call(python.get_current_stream, device);
    const Object handle(stream ? PyObject_GetAttr(&*stream, ptr_name) : nullptr);
    if (!handle) return nullptr;
    Block block{nullptr, (requested + UNIT - 1) / UNIT * UNIT, PyLong_AsSize_t(&*device),
                stratapool_stream(PyLong_AsSize_t(&*handle)), std::move(stream)};
    if (PyErr_Occurred()) return nullptr;

    Account &account = accounts[block.device];
    const size_t size = block.size;
    if ((account.used_bytes += size) > account.most_bytes) {
        status = OVER_LIMIT;
    } else {
        // The request may wait for another thread's free, or for a host function.
        void *thread = PyEval_SaveThread();
        status = stratapool_framework_alloc(&block.pointer, requested, block.device, block.home);
        PyEval_RestoreThread(thread);
    }
    if (status) {
        account.used_bytes -= size;
        return nullptr;
    }
    Block *kept = new Block(std::move(block));
    const Object owner(PyCapsule_New(kept, CAPSULE, release));
    const Object memory =
        call(python.UnownedMemory, number(size_t(kept->pointer)), number(size), owner, device);
    kept->id = size_t(memory.get());
    return call(python.MemoryPointer, memory, number(0)).release();
}

PyObject *allocate(PyObject *, PyObject *argument) {
    const Object index(PyNumber_Index(argument));
    const size_t size = index ? PyLong_AsSize_t(&*index) : 0;
    if (PyErr_Occurred()) return nullptr;
    if (!watchers && size > 0 && size <= PTRDIFF_MAX) {
        int status;
        PyObject *memory = attempt(size, status);
        if (status == STRATAPOOL_STATUS_OK) return memory;
    }
    return call(python.allocate_slowly, index).release();
}

}  // namespace

extern "C" {

// Returns the allocator, as a method of `pool`.
PyObject *stratapool_cupy_start(PyObject *module, PyObject *pool) {
    const auto get = [&](const char *name) { return PyObject_GetAttrString(module, name); };
    python = {get("get_device"),    get("get_current_stream"), get("UnownedMemory"),
              get("MemoryPointer"), get("allocate_slowly"),    get("tell_of_free")};
    ptr_name = PyUnicode_InternFromString("ptr");
    static PyMethodDef method{"malloc", allocate, METH_O, "Allocate device memory from the pool."};
    return PyErr_Occurred() ? nullptr : PyCFunction_NewEx(&method, pool, nullptr);
}

// Returns a MemoryPointer, or else the status.
PyObject *stratapool_cupy_attempt(size_t size) {
    int status;
    PyObject *memory = attempt(size, status);
    return status == STRATAPOOL_STATUS_OK ? memory : PyLong_FromLong(status);
}

Account *stratapool_cupy_account(size_t device) { return &accounts[device]; }

void stratapool_cupy_set_watchers(int count) { watchers = count; }

// Keeps a stream alive until the block that `owner` stands for is freed. Returns 0 if there is
// none.
int stratapool_cupy_keep(PyObject *owner, PyObject *stream) {
    if (!PyCapsule_IsValid(owner, CAPSULE)) return 0;
    auto *block = static_cast<Block *>(PyCapsule_GetPointer(owner, CAPSULE));
    const auto is_it = [&](const Object &kept) { return kept.get() == stream; };
    if (std::none_of(block->users.begin(), block->users.end(), is_it)) {
        Py_IncRef(stream);
        block->users.emplace_back(stream);
    }
    return 1;
}
}
