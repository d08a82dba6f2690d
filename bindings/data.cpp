#include "bindings.h"
#include "dlrt/loader.h"

namespace dlrt::bindings {

void bind_data(py::module_& module) {
  py::class_<data::Source, std::shared_ptr<data::Source>>(module, "Source")
      .def("size", &data::Source::size);

  py::class_<data::Tensors, data::Source, std::shared_ptr<data::Tensors>>(module, "Tensors")
      .def(py::init<const std::vector<at::Tensor>&>())
      .def("tensors", &data::Tensors::tensors);

  py::class_<DataLoader, Stateful, std::shared_ptr<DataLoader>>(module, "DataLoader")
      .def(
          py::init([](const std::shared_ptr<data::Source>& source, int64_t batch_size, bool shuffle,
                      uint64_t seed, bool drop_last, bool pad, int64_t rank, int64_t world_size,
                      int64_t num_workers, int64_t prefetch_factor, c10::Device device) {
            return make_threaded<DataLoader>(
                source, LoaderOptions{batch_size, shuffle, seed, drop_last, pad, rank, world_size,
                                      num_workers, prefetch_factor, device});
          }))
      .def("start", running(&DataLoader::start))
      .def("next", running(&DataLoader::next))
      .def("peek", running(&DataLoader::peek))
      .def("size", &DataLoader::size)
      .def("epoch", running(&DataLoader::epoch))
      .def("position", running(&DataLoader::position))
      .def("set_epoch", running(&DataLoader::set_epoch));
}

}  // namespace dlrt::bindings
