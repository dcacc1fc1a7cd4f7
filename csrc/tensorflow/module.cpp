// ringreduce.tensorflow._kernels. See _kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "call.h"

namespace nb = nanobind;

namespace ringreduce {
namespace {

nb::handle handler;  // Never released: TensorFlow cannot unregister a kernel.

void finish(Call& call, int code, const std::string& message) {
  if (call.finished) return;
  call.finished = true;
  call.code = code;
  call.message = message;
  if (call.deferred) {
    nb::gil_scoped_release unlocked;
    call.conclude();
  }
}

// Python would make and free a thread state, and map a stack for it, on each call from one of TensorFlow's
// threads. This one is never freed: that takes the GIL, which whoever joins the thread may be holding.
void keep_thread_state() { [[maybe_unused]] thread_local PyGILState_STATE kept = PyGILState_Ensure(); }

}  // namespace

bool dispatch(const std::shared_ptr<Call>& call) {
  if (!nb::is_alive()) throw std::runtime_error("a collective ran while Python was exiting");
  nb::gil_scoped_acquire locked;
  keep_thread_state();
  try {
    handler(call);
  } catch (nb::python_error& error) {
    finish(*call, kInternal, error.what());
  }
  if (call->finished) return true;
  call->outlive_kernel();
  call->deferred = true;
  return false;
}

}  // namespace ringreduce

NB_MODULE(_kernels, module) {
  using namespace ringreduce;
  nb::set_leak_warnings(false);
  nb::class_<Call>(module, "Call")
      .def_ro("spec", &Call::spec)
      .def_ro("node", &Call::node)
      .def_ro("iteration", &Call::iteration)
      .def_ro("compiled", &Call::compiled)
      .def_ro("sources", &Call::sources)
      .def_ro("targets", &Call::targets)
      .def_prop_ro(
          "layout",
          [](Call& call) { return nb::bytes(call.layout.data(), call.layout.size() * sizeof(int64_t)); })
      .def("allocate", &Call::allocate)
      .def("finish", finish);
  module.def("set_handler", [](nb::callable function) { handler = function.release(); });
  module.def("open_tensorflow", open_tensorflow);
  module.def("register_op", register_op);
  module.def("register_with_xla", register_with_xla);
}
