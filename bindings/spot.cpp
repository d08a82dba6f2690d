#include "dlrt/spot.h"

#include "bindings.h"

namespace dlrt::bindings {
namespace {

/// Its kind, and its deadline in seconds since the epoch.
using PlainNotice = std::pair<std::string, std::optional<double>>;

PlainNotice plain(const Notice& notice) {
  PlainNotice result{name_of(notice.kind), std::nullopt};
  if (notice.deadline) {
    result.second = std::chrono::duration<double>(notice.deadline->time_since_epoch()).count();
  }
  return result;
}

}  // namespace

void bind_spot(py::module_& module) {
  const py::class_<StopSignal, std::shared_ptr<StopSignal>> base(module, "StopSignal");

  py::class_<SpotWatcher, StopSignal, std::shared_ptr<SpotWatcher>>(module, "SpotWatcher")
      .def(py::init([](std::optional<std::string> endpoint, double interval,
                       std::vector<int> signals, double grace, bool distributed) {
        return make_threaded<SpotWatcher>(SpotOptions{std::move(endpoint), interval,
                                                      std::move(signals), grace,
                                                      distributed ? current_job() : nullptr});
      }))
      .def("check",
           [](SpotWatcher& self) { return run([&] { return static_cast<int>(self.check()); }); })
      .def("notice",
           [](SpotWatcher& self) -> std::optional<PlainNotice> {
             const std::optional<Notice> notice = run([&] { return self.notice(); });
             return notice ? std::optional(plain(*notice)) : std::nullopt;
           })
      .def("on_notice",
           [](SpotWatcher& self, const std::function<void(PlainNotice)>& callback) {
             self.on_notice([callback](const Notice& notice) { callback(plain(notice)); });
           })
      .def("trigger", running(&SpotWatcher::trigger))
      .def("exit", running(&SpotWatcher::exit))
      .def("close", running(&SpotWatcher::close));
}

}  // namespace dlrt::bindings
