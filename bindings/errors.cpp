#include <sys/syscall.h>
#include <torch/csrc/Exceptions.h>

#include <atomic>
#include <csignal>
#include <deque>
#include <mutex>

#include "bindings.h"
#include "dlrt/error.h"
#include "support/interrupt.h"

namespace dlrt::bindings {
namespace {

/// Background threads leave their warnings and log lines here, and so never wait for the GIL.
struct PendingWarnings {
  std::mutex mutex;
  std::deque<std::pair<std::string, bool>> messages;  ///< Each with whether it is a warning.
  std::atomic<bool> any = false;
};

PendingWarnings& pending_warnings() {
  static auto* pending = new PendingWarnings;
  return *pending;
}

/// A message may hold a path, and a path need not be UTF-8.
py::object decoded(const std::string& message) {
  return py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(message.c_str()));
}

void translate(std::exception_ptr pending) {
  const auto own = [](const char* name) { return py::module_::import("dlrt._errors").attr(name); };
  try {
    std::rethrow_exception(std::move(pending));
  } catch (const Interrupted&) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const Preempted& stop) {
    // An instance, since Python would take a bare message for the exit code if nothing catches it.
    py::set_error(own("Preempted"), own("Preempted")(decoded(stop.what())));
  } catch (const CheckpointError& error) {
    py::set_error(own("CheckpointError"), decoded(error.what()));
  } catch (const Error& error) {
    py::set_error(PyExc_RuntimeError, decoded(error.what()));
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
  } catch (const python_error&) {
    torch::translate_exception_to_python(std::current_exception());
  }
}

}  // namespace

void flush_warnings() {
  PendingWarnings& pending = pending_warnings();
  while (pending.any) {
    std::unique_lock lock(pending.mutex);
    const auto [message, is_warning] = std::move(pending.messages.front());
    pending.messages.pop_front();
    pending.any = !pending.messages.empty();
    lock.unlock();
    if (is_warning) {
      py::module_::import("warnings")
          .attr("warn")(decoded(message), py::handle(PyExc_UserWarning), 2);
    } else {
      // A handler that writes UTF-8 could not take a path's stray bytes.
      const py::object text = py::bytes(message).attr("decode")("utf-8", "backslashreplace");
      py::module_::import("dlrt._log").attr("logger").attr("info")("%s", text);
    }
  }
}

void bind_errors(py::module_& /*module*/) {
  py::register_local_exception_translator(translate);
  set_interrupt_check([] {
    if (syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) return false;
    const py::gil_scoped_acquire acquire;
    if (PyOS_InterruptOccurred() == 0) return false;
    const py::module_ signal = py::module_::import("_signal");
    if (signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return true;
    PyErr_SetInterrupt();  // The script's own handler may want the wait to go on.
    return false;
  });
  const auto keeper = [](bool is_warning) {
    return [is_warning](const std::string& message) {
      PendingWarnings& pending = pending_warnings();
      const std::scoped_lock lock(pending.mutex);
      pending.messages.emplace_back(message, is_warning);
      pending.any = true;
    };
  };
  set_warning_handler(keeper(true));
  set_log_handler(keeper(false));
}

}  // namespace dlrt::bindings
