// One run of one of our ops, by TensorFlow's executor or by XLA, as Python sees it.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace ringreduce {

using Shape = std::vector<int64_t>;

// The status codes that TensorFlow and XLA share.
enum Code { kOk = 0, kInternal = 13 };

class Call {
 public:
  virtual ~Call() = default;

  // The memory of a result, or 0 if it cannot have that shape.
  virtual uintptr_t allocate(size_t index, const Shape& shape) = 0;
  // Makes it safe to `conclude` after the kernel has returned.
  virtual void outlive_kernel() { throw std::logic_error("this call must finish before it returns"); }
  // Hands results and status to the framework. Called once, without the GIL.
  virtual void conclude() {}

  void add_input(int dtype, const Shape& shape, void* data) {
    layout.push_back(dtype);
    layout.push_back(shape.size());
    layout.insert(layout.end(), shape.begin(), shape.end());
    sources.push_back(reinterpret_cast<uintptr_t>(data));
  }

  std::string spec;  // What to do. Only Python reads it.
  std::string node;
  int64_t iteration = 0;  // Of the loop in the graph.
  bool compiled = false;
  std::vector<int64_t> layout;  // For each input: dtype, number of dimensions, dimensions.
  std::vector<uintptr_t> sources;
  std::vector<uintptr_t> targets;  // Only where each result is shaped like its input.

  // Guarded by the GIL.
  bool finished = false;
  bool deferred = false;
  int code = kOk;
  std::string message;
};

// Gives the call to Python. True if it has finished; if not, Python concludes it later.
bool dispatch(const std::shared_ptr<Call>& call);

void register_op(const std::string& name, bool same_shape);
void open_tensorflow(const std::string& path, bool done_is_on_stack);
void register_with_xla(const std::string& path, const std::string& target);

// A library that the process has loaded already.
class Library {
 public:
  explicit Library(const std::string& path, int flags = RTLD_NOLOAD)
      : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | flags)) {
    if (!handle_) throw std::runtime_error(path + " is not loaded");
  }

  void* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (!symbol) throw std::runtime_error(path_ + " lacks " + name);
    return symbol;
  }

 private:
  std::string path_;
  void* handle_;
};

// Declares a member of a struct that has a `library`.
#define RINGREDUCE_IMPORT(result, name, ...) \
  result (*name)(__VA_ARGS__) = reinterpret_cast<result (*)(__VA_ARGS__)>(library.find(#name))

}  // namespace ringreduce
