#include "bindings.h"
#include "c10d/collectives.h"
#include "dlrt/mixed_precision.h"

namespace dlrt::bindings {

void bind_amp(py::module_& module) {
  py::class_<OptimizerRef>(module, "OptimizerRef")
      .def(py::init([](py::handle optimizer, decltype(OptimizerRef::parameters) parameters,
                       decltype(OptimizerRef::step) step,
                       decltype(OptimizerRef::fused_step) fused_step) {
        return OptimizerRef{optimizer.ptr(), std::move(parameters), std::move(step),
                            std::move(fused_step)};
      }));

  py::class_<GradScaler, Stateful, std::shared_ptr<GradScaler>>(module, "GradScaler")
      .def(
          py::init([](double scale, double growth, double backoff, int64_t interval, bool enabled) {
            return std::make_shared<GradScaler>(
                GradScalerOptions{scale, growth, backoff, interval, enabled});
          }))
      .def("scale", running(&GradScaler::scale))
      .def("unscale_", running(&GradScaler::unscale_))
      .def("step", running(&GradScaler::step))
      .def("update", running(&GradScaler::update))
      .def("get_scale", running(&GradScaler::get_scale))
      .def("is_enabled", [](const GradScaler& self) { return self.options().enabled; })
      .def("schedule",
           [](const GradScaler& self) {
             const GradScalerOptions& options = self.options();
             return std::tuple(options.growth_factor, options.backoff_factor,
                               options.growth_interval);
           })
      .def("set_schedule", &GradScaler::set_schedule);

  py::class_<Parallelism>(module, "Parallelism")
      .def(py::init([](int64_t size, decltype(Parallelism::sum) sum,
                       decltype(Parallelism::set_sync) set_sync,
                       decltype(Parallelism::synced) synced, decltype(Parallelism::shards) shards,
                       decltype(Parallelism::box) box, std::optional<c10::Device> device,
                       const std::optional<std::string>& group) {
        return Parallelism{size,
                           std::move(sum),
                           std::move(set_sync),
                           std::move(synced),
                           std::move(shards),
                           std::move(box),
                           device,
                           group ? collectives_of(*group) : Collectives()};
      }));

  py::enum_<LayerWatch::Depth>(module, "WatchDepth")
      .value("OFF", LayerWatch::Depth::Off)
      .value("ON", LayerWatch::Depth::On)
      .value("UNCOMPILED", LayerWatch::Depth::Uncompiled);

  using Options = MixedPrecisionOptions;
  py::class_<MixedPrecision, Stateful, std::shared_ptr<MixedPrecision>>(module, "MixedPrecision")
      .def(py::init([](std::vector<OptimizerRef> optimizers, std::optional<c10::ScalarType> dtype,
                       bool native_bf16, int64_t accumulate, std::optional<double> clip_norm,
                       decltype(Options::scheduler) scheduler,
                       decltype(Options::named_parameters) named_parameters,
                       decltype(Options::statistics) statistics, Parallelism parallelism,
                       bool track_norm, decltype(LayerWatch::set) watch_layers,
                       decltype(LayerWatch::take_first) take_first,
                       const std::shared_ptr<Stateful>& loader, decltype(Options::buffers) buffers,
                       decltype(Options::seed) seed) {
        Options options{dtype,
                        native_bf16,
                        accumulate,
                        clip_norm,
                        std::move(scheduler),
                        std::move(named_parameters),
                        std::move(statistics),
                        std::move(parallelism),
                        track_norm,
                        {std::move(watch_layers), std::move(take_first)},
                        std::dynamic_pointer_cast<MicroBatchLoader>(loader),
                        std::move(buffers),
                        std::move(seed)};
        return run([&] {
          return std::make_shared<MixedPrecision>(std::move(optimizers), std::move(options));
        });
      }))
      .def("dtype", &MixedPrecision::dtype)
      .def("device", &MixedPrecision::device)
      .def("scaler",
           [](const std::shared_ptr<MixedPrecision>& self) {
             return std::shared_ptr<GradScaler>(self, &self->scaler());
           })
      .def("grad_norm", &MixedPrecision::grad_norm)
      .def("loss", &MixedPrecision::loss)
      .def("skipped_steps", running(&MixedPrecision::skipped_steps))
      .def("before_forward", running(&MixedPrecision::before_forward))
      .def("backward", running(&MixedPrecision::backward))
      .def("flush", running(&MixedPrecision::flush));
}

}  // namespace dlrt::bindings
