#include "dlrt/meter.h"

#include "bindings.h"
#include "meter/summary.h"
#include "support/meter_log.h"

namespace dlrt::bindings {
namespace {

/// Calls the methods of a Python object that follows `CurveWriter`.
class PythonCurveWriter final : public CurveWriter {
 public:
  explicit PythonCurveWriter(const py::object& writer)
      : name_(writer.attr("name").cast<std::string>()),
        begin_(writer.attr("begin").cast<decltype(begin_)>()),
        add_(writer.attr("add").cast<decltype(add_)>()),
        end_(writer.attr("end").cast<decltype(end_)>()) {}

  std::string name() const override { return name_; }
  void begin(const std::string& id, int64_t step, const History& history) override {
    call([&] {
      begin_(id, step, [history](const Visit& visit) {
        history([&](const CurvePoint& point) { visit(point.step, point.values); });
      });
    });
  }
  void add(const CurvePoint& point) override {
    call([&] { add_(point.step, point.values); });
  }
  void end(Ending ending) override {
    call([&] { end_(ending); });
  }

 private:
  using Visit = std::function<void(int64_t, Metrics)>;

  /// An `Exception` becomes the meter's warning, but a `KeyboardInterrupt` goes on to the user.
  static void call(const std::function<void()>& work) {
    try {
      work();
    } catch (const py::error_already_set& error) {
      const py::gil_scoped_acquire acquire;
      if (!error.matches(PyExc_Exception)) throw;
      throw Error(py::repr(error.value()).cast<std::string>());
    }
  }

  std::string name_;
  std::function<void(std::string, int64_t, std::function<void(const Visit&)>)> begin_;
  Visit add_;
  std::function<void(Ending)> end_;
};

}  // namespace

void bind_meter(py::module_& module) {
  py::enum_<CurveWriter::Ending>(module, "Ending")
      .value("Finished", CurveWriter::Ending::Finished)
      .value("Preempted", CurveWriter::Ending::Preempted)
      .value("Failed", CurveWriter::Ending::Failed);

  py::class_<Meter, std::shared_ptr<Meter>>(module, "Meter")
      .def(py::init([](const Path& directory, decltype(MeterOptions::loader_stats) loader_stats,
                       std::optional<int64_t> every_steps, bool progress, int rank, int size,
                       bool tensorboard, const std::vector<py::object>& writers) {
        MeterOptions options{
            std::move(loader_stats), every_steps, progress, {rank, size}, tensorboard};
        for (const py::object& writer : writers)
          options.writers.push_back(std::make_shared<PythonCurveWriter>(writer));
        return make_threaded<Meter>(directory, std::move(options));
      }))
      .def("record_tensor",
           running<void, Meter, const std::string&, const at::Tensor&>(&Meter::record))
      .def("record_number", running<void, Meter, const std::string&, double>(&Meter::record))
      .def("add_samples", running(&Meter::add_samples))
      .def("step", running(&Meter::step))
      .def("noticed", running(&Meter::noticed))
      .def("close", running(&Meter::close));

  module.attr("meter_log_name") = meter_log_name;
  module.def("summarize_log", [](const Path& file) {
    return run([&] { return summarize_log(*local_file_system()->open(file, Access::Cached)); });
  });
}

}  // namespace dlrt::bindings
