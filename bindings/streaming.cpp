#include "bindings.h"
#include "data/batch_planner.h"
#include "data/progress.h"
#include "data/saved_layout.h"
#include "dlrt/mixture.h"
#include "dlrt/shards.h"
#include "images/index_writer.h"
#include "storage/stores.h"

namespace dlrt::bindings {
namespace {

/// A source whose samples Python makes, so that it has only an order.
template <class Base>
struct ReadInPython : Base {
  using Base::Base;
  std::vector<data::Field> fields() const override { return {}; }
  void read(std::span<const data::Sample> /*samples*/,
            std::span<std::byte* const> /*buffers*/) const override {
    throw std::logic_error("this source is read in Python");
  }
};

struct PythonDataset final : ReadInPython<data::Source> {
  explicit PythonDataset(int64_t given) : length(given) {}
  int64_t size() const override { return length; }
  int64_t length;
};

}  // namespace

void bind_streaming(py::module_& module) {
  using Paths = std::vector<std::filesystem::path>;
  using data::Mixture;
  using data::Source;
  using Shards = ReadInPython<data::Shards>;

  py::class_<PythonDataset, Source, std::shared_ptr<PythonDataset>>(module, "PythonDataset")
      .def(py::init<int64_t>());
  py::class_<Shards, Source, std::shared_ptr<Shards>>(module, "Shards")
      .def(py::init([](const Paths& paths, const data::StreamOptions& options) {
        return run([&] { return std::make_shared<Shards>(paths, options); });
      }))
      .def("shard_of",
           [](const Shards& self, int64_t index) { return py::bytes(self.shard_of(index)); })
      .def("members", [](const Shards& self, int64_t index) {
        const auto samples = run([&] { return self.members(std::array{data::Sample{index}}); });
        py::list members;
        for (const auto& [name, bytes] : samples[0])
          members.append(py::make_tuple(py::bytes(name), py::bytes(bytes)));
        return members;
      });
  py::class_<Mixture, Source, std::shared_ptr<Mixture>>(module, "Mixture")
      .def(py::init([](const std::vector<std::shared_ptr<Source>>& sources,
                       const std::vector<double>& weights, int64_t length) {
        return std::make_shared<Mixture>(
            std::vector<std::shared_ptr<const Source>>(sources.begin(), sources.end()), weights,
            length);
      }))
      .def("locate", &Mixture::locate)
      .def("has_alike_sources", &Mixture::has_alike_sources);

  py::class_<BatchPlanner>(module, "BatchPlanner")
      .def(py::init<std::shared_ptr<Source>, const LoaderOptions&>())
      .def("progress",
           [](const BatchPlanner& self, const LoaderOptions& options, int64_t length) {
             return std::make_shared<Progress>(options, length, Progress::Stream{}, self.layout());
           })
      .def("prepare", [](BatchPlanner& self, const Cursor& at) {
        std::vector<int64_t> indices;
        for (const data::Sample& sample : run([&] { return self.prepare(at); }))
          indices.push_back(sample.index);
        return indices;
      });

  module.def("layout_moved_to", [](const Value& state, int64_t epoch, int64_t position) {
    const Cursor was{.epoch = state.at("epoch").as<int64_t>(),
                     .position = state.at("position").as<int64_t>()};
    return layout_moved_to(state.at("layout"), was, epoch, position);
  });

  py::class_<data::IndexWriter>(module, "IndexWriter")
      .def(py::init())
      .def("add", running(&data::IndexWriter::add))
      .def("write", running(&data::IndexWriter::write));
  module.def("read_object", [](const std::string& folder, const std::string& name) {
    auto found = run([&] { return store_for_url(folder)->read({name}, {}); });
    return found.empty() ? std::nullopt : std::optional(py::bytes(found[name]));
  });
  module.attr("DATASET_INDEX") = data::dataset_index_name;
}

}  // namespace dlrt::bindings
