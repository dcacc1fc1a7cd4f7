// The Python bindings. ringreduce/_native.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "mpi_library.h"
#include "pulse.h"
#include "shared_group.h"
#include "wait.h"

namespace nb = nanobind;
using namespace ringreduce;

namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

char* pointer(uintptr_t address) { return reinterpret_cast<char*>(address); }

void run_signal_handlers() {
  if (syscall(SYS_gettid) != getpid()) return;  // Python runs them in the main thread only.
  nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

std::vector<Buffer> by_rank(const std::vector<uintptr_t>& addresses, const std::vector<size_t>& row_sizes,
                            const std::vector<std::vector<size_t>>& rows) {
  std::vector<std::vector<Run>> runs(rows.at(0).size());
  for (size_t tensor = 0; tensor < addresses.size(); ++tensor) {
    char* start = pointer(addresses[tensor]);
    for (size_t rank = 0; rank < runs.size(); ++rank) {
      runs[rank].push_back({start, rows.at(tensor).at(rank) * row_sizes.at(tensor)});
      start += runs[rank].back().size;
    }
  }
  return {runs.begin(), runs.end()};
}

void bind_buffer(nb::module_& m) {
  nb::class_<Buffer>(m, "Buffer")
      .def("__init__",
           [](Buffer* self, const std::vector<uintptr_t>& addresses, const std::vector<size_t>& sizes) {
             if (addresses.size() != sizes.size()) throw std::invalid_argument("expected a size per address");
             std::vector<Run> runs(sizes.size());
             for (size_t i = 0; i < runs.size(); ++i) runs[i] = {pointer(addresses[i]), sizes[i]};
             new (self) Buffer(runs);
           })
      .def_static("at", [](uintptr_t address, size_t size) { return Buffer(pointer(address), size); })
      .def_static("join",
                  [](const std::vector<Buffer>& buffers) {
                    std::vector<Run> runs;
                    for (const Buffer& buffer : buffers) buffer.append_runs(runs);
                    return Buffer(runs);
                  })
      .def_static("by_rank", &by_rank)
      .def_prop_ro("size", &Buffer::size)
      .def_prop_ro("contiguous", &Buffer::contiguous)
      .def("overlaps_itself", &Buffer::overlaps_itself)
      .def("slice", &Buffer::slice)
      .def("split", &Buffer::split)
      .def("runs", [](const Buffer& self) {
        std::vector<Run> runs;
        self.append_runs(runs);
        std::vector<std::pair<uintptr_t, size_t>> result;
        for (Run run : runs) result.emplace_back(reinterpret_cast<uintptr_t>(run.data), run.size);
        return result;
      });

  m.def("copy", &copy, WithoutGil());
  m.def("address_of", [](nb::handle object) {
    Py_buffer view;
    if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_SIMPLE)) throw nb::python_error();
    auto address = reinterpret_cast<uintptr_t>(view.buf);
    PyBuffer_Release(&view);
    return address;
  });
}

void bind_reduction(nb::module_& m) {
  nb::enum_<Element> elements(m, "Element");
#define X(name, type) elements.value(#name, Element::name);
  RINGREDUCE_ELEMENTS(X)
#undef X

  nb::enum_<Operation>(m, "Operation")
      .value("sum", Operation::sum)
      .value("min", Operation::min)
      .value("max", Operation::max)
      .value("product", Operation::product);

  nb::class_<Reduction>(m, "Reduction")
      .def(nb::init<Element, Operation, double, double>())
      .def(nb::init<Element, Operation, double, double, Element>())
      .def_ro("element", &Reduction::element)
      .def_ro("operation", &Reduction::operation)
      .def_ro("divisor", &Reduction::divisor)
      .def_ro("scale", &Reduction::scale)
      .def_ro("wire", &Reduction::wire)
      .def_prop_ro("element_size", &Reduction::element_size);

  m.def(
      "combine",
      [](const Buffer& target, const std::vector<std::pair<Buffer, double>>& weighted, const Reduction& how) {
        std::vector<Term> terms;
        for (const auto& [values, weight] : weighted) terms.push_back({values, weight});
        combine(target, terms, how);
      },
      WithoutGil());
  m.def("packed_size", &packed_size);
  m.def("pack", &pack, WithoutGil());
  m.def("unpack", &unpack, WithoutGil());
  m.def(
      "combine_packed",
      [](const Buffer& packed, const Buffer& plain, const std::pair<Buffer, double>& arrived,
         const std::pair<Buffer, double>& own, const Reduction& how) {
        combine_packed(packed, plain, {arrived.first, arrived.second}, {own.first, own.second}, how);
      },
      WithoutGil());
  m.def("instruction_sets", &instruction_sets);
  m.def("use_instruction_set", &use_instruction_set);
}

void bind_shared_group(nb::module_& m) {
  static PyObject* peer_left = PyErr_NewException("ringreduce._native.PeerLeft", nullptr, nullptr);
  m.attr("PeerLeft") = nb::handle(peer_left);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const PeerLeft& left) {
      PyErr_SetObject(peer_left, nb::int_(left.rank).ptr());
    }
  });

  nb::class_<SharedGroup>(m, "SharedGroup")
      .def("__init__",
           [](SharedGroup* self, uintptr_t address, size_t rank, size_t size, size_t slot_bytes) {
             new (self) SharedGroup(pointer(address), rank, size, slot_bytes);
           })
      .def_static("bytes_needed", &SharedGroup::bytes_needed)
      .def("allreduce", &SharedGroup::allreduce, WithoutGil())
      .def("reducescatter", &SharedGroup::reducescatter, WithoutGil())
      .def("allgather", &SharedGroup::allgather, WithoutGil())
      .def("alltoall", &SharedGroup::alltoall, WithoutGil())
      .def("leave", &SharedGroup::leave)
      .def("post", [](SharedGroup& self, nb::bytes message) { self.post({message.c_str(), message.size()}); })
      .def("collect", [](SharedGroup& self, double timeout) {
        std::optional<std::vector<std::string>> messages;
        {
          nb::gil_scoped_release released;
          messages = self.collect(timeout);
        }
        nb::list result;
        if (messages) {
          for (const std::string& message : *messages)
            result.append(nb::bytes(message.data(), message.size()));
        }
        return result;
      });
}

// It runs for each parameter, between autograd's kernels, where entering the interpreter is dear.
void note_arrival(nb::handle current_pass, nb::list plain_pass, nb::dict arrived, nb::handle otherwise,
                  nb::handle key, nb::handle) {
  if (plain_pass.size() && current_pass().equal(plain_pass[0])) {
    arrived[key] = nb::none();
  } else {
    otherwise(key);
  }
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // The coordinator is a daemon thread, and may outlive the module.
  check_interrupt = run_signal_handlers;

  bind_buffer(m);
  bind_reduction(m);
  bind_shared_group(m);

  nb::class_<MpiLibrary>(m, "MpiLibrary")
      .def(nb::init<const std::string&, size_t, size_t>())
      .def("wait_some", &MpiLibrary::wait_some, WithoutGil())
      .def("finalize_at_successful_exit", &MpiLibrary::finalize_at_successful_exit);

  m.def("note_arrival", &note_arrival, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
        nb::arg().none());
  m.def("start_pulse", &pulse::start);
  m.def("mark_background_thread", [] { in_background = true; });
  m.def("ask_for_short_turns", &ask_for_short_turns);
  m.def("count_waiting_callers", [](int change) { waiting_callers += change; });
  m.def("exit_after", [](double seconds, int status) {
    std::thread([=] {
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
      _exit(status);
    }).detach();
  });
}
