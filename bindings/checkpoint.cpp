#include "dlrt/checkpoint.h"

#include "bindings.h"
#include "checkpoint/inspect/inspect.h"
#include "checkpoint/mirror/compile_cache.h"
#include "dlrt/meter.h"
#include "storage/stores.h"

namespace dlrt::bindings {

void bind_checkpoint(py::module_& module) {
  using Count = std::optional<int64_t>;
  using Path = std::filesystem::path;

  set_s3_python(py::module_::import("sys").attr("executable").cast<Path>());

  py::class_<Best>(module, "Best").def(py::init([](std::string metric, bool maximise, int64_t k) {
    return Best{std::move(metric), maximise ? Best::Mode::Max : Best::Mode::Min, k};
  }));

  module.def("maximises",
             [](const std::string& metric) { return mode_for(metric) == Best::Mode::Max; });

  py::class_<ImportedFile>(module, "ImportedFile")
      .def(py::init<Value, decltype(ImportedFile::read)>());

  py::class_<SaveHandle>(module, "SaveHandle")
      .def_property_readonly("path", &SaveHandle::path)
      .def("wait", running(&SaveHandle::wait))
      .def("record", running(&SaveHandle::record));

  py::class_<CheckpointManager, std::shared_ptr<CheckpointManager>>(module, "CheckpointManager")
      .def(
          py::init([](const Path& directory, const State& state, Count every_steps,
                      std::optional<double> every_seconds, Count max_steps, Count keep_last,
                      Count keep_every, std::optional<Best> keep_best, KeepRule keep_rule,
                      std::shared_ptr<StopSignal> watcher, bool overlap, Count staging_bytes,
                      std::shared_ptr<Stateful> generators, bool distributed,
                      const std::optional<Path>& mirror, double mirror_timeout, bool skip_unchanged,
                      std::shared_ptr<Meter> meter, std::optional<double> continuous_seconds,
                      std::optional<std::vector<std::string>> mirror_files, bool resumes_in_place) {
            const CheckpointOptions options{
                .every_steps = every_steps,
                .every_seconds = every_seconds,
                .max_steps = max_steps,
                .retention = {keep_last, keep_every, std::move(keep_best), std::move(keep_rule)},
                .watcher = std::move(watcher),
                .overlap = overlap ? Overlap::Optimizer : Overlap::None,
                .staging_bytes = staging_bytes,
                .generators = std::move(generators),
                .job = distributed ? current_job() : nullptr,
                .mirror = mirror,
                .mirror_timeout = mirror_timeout,
                .skip_unchanged = skip_unchanged,
                .meter = std::move(meter),
                .continuous_seconds = continuous_seconds,
                .mirror_files = std::move(mirror_files),
                .resumes_in_place = resumes_in_place};
            return run([&] { return make_threaded<CheckpointManager>(directory, state, options); });
          }))
      .def("restore",
           [](CheckpointManager& self, Count step, bool best, std::optional<Path> source,
              std::optional<std::vector<std::string>> only, bool strict, bool again,
              RenameKey rename, decltype(RestoreOptions::importer) importer) {
             const RestoreOptions options{step,   best,  std::move(source), std::move(only),
                                          strict, again, std::move(rename), std::move(importer)};
             return run([&] { return self.restore(options); });
           })
      .def("directory", &CheckpointManager::directory)
      .def("mirror", &CheckpointManager::mirror)
      .def("run_id", &CheckpointManager::run_id)
      .def("every",
           [](CheckpointManager& self, int64_t steps,
              const std::function<void(SaveHandle)>& callback) {
             run([&] { self.every(steps, callback); });
           })
      .def("keep_weights", running(&CheckpointManager::keep_weights))
      .def("step", running(&CheckpointManager::step))
      .def("current_step", &CheckpointManager::current_step)
      .def("done", &CheckpointManager::done)
      .def("save", running(&CheckpointManager::save))
      .def("fence", running(&CheckpointManager::fence))
      .def("begin_evaluating", running(&CheckpointManager::begin_evaluating))
      .def("end_evaluating", running(&CheckpointManager::end_evaluating))
      .def("poll", running(&CheckpointManager::poll))
      .def("wait", running(&CheckpointManager::wait))
      .def("steps", running(&CheckpointManager::steps))
      .def("close", running(&CheckpointManager::close));

  py::class_<CompileCacheStore>(module, "CompileCacheStore")
      .def(py::init<std::string>())
      .def("fetch", running(&CompileCacheStore::fetch))
      .def("put", &CompileCacheStore::put, py::call_guard<py::gil_scoped_release>())
      .def("cancel", &CompileCacheStore::cancel);

  module.def("read_checkpoint",
             [](const Path& directory) { return run([&] { return read_checkpoint(directory); }); });
  module.def("load", [](const Path& location, Count step, std::optional<Best> best,
                        std::optional<std::vector<std::string>> only) {
    const LoadOptions options{step, std::move(best), std::move(only)};
    return run([&] { return load(location, options); });
  });
  module.def("list_checkpoints", [](const Path& location, const std::optional<Path>& mirror) {
    return run([&] { return list_checkpoints(location, mirror); });
  });
  module.def("list_runs",
             [](const Path& location) { return run([&] { return list_runs(location); }); });
  module.def("has_object", [](const std::string& folder, const std::string& name) {
    return run([&] { return has_object(folder, name); });
  });
  module.def("upload_file", [](const Path& file, const std::string& folder) {
    run([&] { upload_file(file, folder); });
  });
  module.def("set_pinned", [](const Path& location, Count step, const std::optional<Path>& mirror,
                              bool is_pinned) {
    return run([&] { return set_pinned(location, step, mirror, is_pinned); });
  });
  module.def("verify_checkpoints",
             [](const Path& location, const std::function<void(const Value&)>& report) {
               run([&] { verify_checkpoints(location, report); });
             });
  module.def("write_safetensors", [](const Path& file, const NamedTensors& tensors) {
    run([&] { write_safetensors(file, tensors); });
  });
}

}  // namespace dlrt::bindings
