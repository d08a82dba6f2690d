#include <torch/csrc/Generator.h>

#include "bindings.h"
#include "data/channel.h"
#include "data/iteration.h"
#include "data/worker_signals.h"

namespace dlrt::bindings {
namespace {

/// A reader whose methods are Python's, for the length of one call. They are called with the GIL
/// held, so that no guard is in the way when Python ends a daemon thread at exit.
struct PythonReader final : BatchReader {
  explicit PythonReader(py::handle given) : reader(given) {}

  void seek(const Cursor& cursor) override { reader.attr("seek")(Cursor(cursor)); }
  std::optional<Item> read() override { return item_of(reader.attr("read")(false)); }
  std::optional<Item> try_read() override { return item_of(reader.attr("read")(true)); }
  void deliver(Batch tensors) override { reader.attr("deliver")(tensors); }
  void run_blocking(c10::function_ref<void()> work) override { run(work); }

  static std::optional<Item> item_of(const py::object& fields) {
    if (fields.is_none()) return std::nullopt;
    auto [position, samples, tensors, is_batch] =
        fields.cast<std::tuple<int64_t, int64_t, Batch, bool>>();
    return Item{position, samples, std::move(tensors), is_batch};
  }

  py::handle reader;
};

void bind_order(py::module_& module) {
  py::class_<LoaderOptions>(module, "LoaderOptions")
      .def(py::init([](int64_t batch_size, bool shuffle, uint64_t seed, bool drop_last, bool pad,
                       int64_t rank, int64_t world_size, int64_t num_workers,
                       int64_t prefetch_factor, c10::Device device, bool pin_memory,
                       std::optional<int64_t> global_batch_size, int64_t job_rank,
                       std::optional<int64_t> micro_batch_size) {
        return validated({batch_size, shuffle, seed, drop_last, pad, rank, world_size, num_workers,
                          prefetch_factor, device, pin_memory, global_batch_size, job_rank,
                          micro_batch_size});
      }))
      .def("__reduce__",
           [](const LoaderOptions& self) {
             return py::make_tuple(
                 py::type::of<LoaderOptions>(),
                 py::make_tuple(self.batch_size, self.shuffle, self.seed, self.drop_last, self.pad,
                                self.rank, self.world_size, self.num_workers, self.prefetch_factor,
                                self.device, self.pin_memory, self.global_batch_size, self.job_rank,
                                self.micro_batch_size));
           })
      .def_readonly("batch_size", &LoaderOptions::batch_size)
      .def_readonly("shuffle", &LoaderOptions::shuffle)
      .def_readonly("seed", &LoaderOptions::seed)
      .def_readonly("rank", &LoaderOptions::rank)
      .def_readonly("world_size", &LoaderOptions::world_size)
      .def_readonly("num_workers", &LoaderOptions::num_workers)
      .def_readonly("prefetch_factor", &LoaderOptions::prefetch_factor)
      .def_readonly("device", &LoaderOptions::device)
      .def_readonly("micro_batch_size", &LoaderOptions::micro_batch_size)
      .def_property_readonly("global_size", &global_size)
      .def("batch_count", [](const LoaderOptions& self, int64_t length,
                             bool in_lockstep) { return batch_count(length, self, in_lockstep); })
      .def("step_count",
           [](const LoaderOptions& self, int64_t length) { return step_count(length, self); })
      .def("upcoming_key", [](const LoaderOptions& self, const Cursor& at,
                              int64_t length) { return upcoming_key(at, length, self); })
      .def("batch_at",
           [](const LoaderOptions& self, const Cursor& at, int64_t length) {
             const std::optional<Slice> slice = slice_at(at, length, self);
             return slice ? std::optional(std::tuple(slice->begin, slice->count, slice->next,
                                                     at.after(*slice)))
                          : std::nullopt;
           })
      .def("slice_at", [](const LoaderOptions& self, int64_t position, int64_t length) {
        const std::optional<Slice> slice = slice_at(position, length, self);
        return slice ? std::optional(std::tuple(slice->begin, slice->count, slice->next))
                     : std::nullopt;
      });

  py::class_<Order>(module, "Order")
      .def(py::init<int64_t, uint64_t, int64_t, bool>())
      .def(py::init<int64_t, uint64_t, int64_t, bool, uint64_t>())
      .def("key_at", &Order::key_at)
      .def("indices", [](const Order& self, int64_t begin, int64_t count) {
        std::vector<int64_t> indices(count);
        for (int64_t i = 0; i < count; ++i) indices[i] = self.at(begin + i).index;
        return indices;
      });
  module.def("derive", &derive);
  module.def("take_seed", &take_seed);
  module.attr("MOST_BATCHES_AHEAD") = ReadAhead::most_batches;

  py::class_<Cursor>(module, "Cursor")
      .def("moved_to", &Cursor::moved_to)
      .def_readonly("turn", &Cursor::turn)
      .def_readonly("in_lockstep", &Cursor::in_lockstep)
      .def_readonly("salt", &Cursor::salt)
      .def_readonly("seed", &Cursor::seed)
      .def_readonly("epoch", &Cursor::epoch)
      .def_readonly("position", &Cursor::position);

  using Stream = Progress::Stream;
  py::class_<Progress, Stateful, std::shared_ptr<Progress>>(module, "Progress",
                                                            py::multiple_inheritance())
      .def(py::init<const LoaderOptions&, int64_t>())
      .def(py::init([](const LoaderOptions& options, decltype(Stream::save) save,
                       decltype(Stream::load) load, decltype(Stream::mismatches) mismatches) {
        return std::make_shared<Progress>(
            options, Progress::unknown_length,
            Stream{std::move(save), std::move(load), std::move(mismatches)});
      }))
      .def("start", [](Progress& self) { return run([&] { return self.start(); }); })
      .def("upcoming", &Progress::upcoming)
      .def("epoch", [](const Progress& self) { return self.cursor().epoch; })
      .def("position", [](const Progress& self) { return self.cursor().position; })
      .def("set_epoch", &Progress::set_epoch)
      .def("set_length", &Progress::set_length)
      .def("stats", &Progress::stats);
}

void bind_transport(py::module_& module) {
  py::class_<BatchTransfer, std::shared_ptr<BatchTransfer>>(module, "BatchTransfer")
      .def(py::init<const LoaderOptions&>())
      .def("connect", running(&BatchTransfer::connect))
      .def("pins", &BatchTransfer::pins)
      .def("move",
           [](BatchTransfer& self, const Batch& host) {
             return run([&] { return self.receive(self.send(host)); });
           })
      .def("read", [](BatchTransfer& self, const data::Source& source,
                      const std::vector<int64_t>& indices, const Order& order, int64_t begin) {
        std::vector<data::Sample> samples;
        for (const int64_t index : indices) {
          if (index < -source.size() || index >= source.size()) {
            throw py::index_error("the sampler gave " + std::to_string(index) +
                                  ", and the dataset has " + std::to_string(source.size()) +
                                  " samples");
          }
          samples.push_back({index < 0 ? index + source.size() : index, order.key_at(begin++)});
        }
        // Its warnings are left for the loop's own thread.
        const py::gil_scoped_release release;
        return self.read(source, samples);
      });

  py::class_<Iteration>(module, "Iteration")
      .def(py::init<Progress&, BatchTransfer&>(), py::keep_alive<1, 2>(), py::keep_alive<1, 3>())
      .def("next",
           [](Iteration& self, int64_t token, py::handle given) {
             PythonReader reader(given);
             return self.next(token, reader);
           })
      .def("key", &Iteration::key)
      .def("interrupt", &Iteration::interrupt);

  py::class_<Sender>(module, "Sender")
      .def(py::init<int>())
      .def("send", [](Sender& self, std::string layout, Batch tensors) {
        const Parcel parcel{std::move(layout), std::move(tensors)};
        const py::gil_scoped_release release;
        return self.send(parcel);
      });
  py::class_<Receiver, std::shared_ptr<Receiver>>(module, "Receiver")
      .def(py::init([](const std::shared_ptr<BatchTransfer>& transfer) {
        return make_threaded<Receiver>(transfer);
      }))
      .def("descriptor", &Receiver::descriptor)
      .def("close", &Receiver::close)
      .def("receive", [](Receiver& self, double seconds) -> py::object {
        const auto parcel =
            run([&] { return self.receive(std::chrono::duration<double>(seconds)); });
        if (!parcel) return py::none();
        return py::make_tuple(py::bytes(parcel->layout), parcel->tensors);
      });
  module.attr("SHIELDED_SIGNALS") = shielded_signals;
  module.def("shield_worker", &shield_worker);
  module.def("is_running", &is_running);
}

}  // namespace

void bind_loader(py::module_& module) {
  bind_order(module);
  bind_transport(module);

  py::class_<LoaderStats>(module, "LoaderStats")
      .def_readonly("samples", &LoaderStats::samples)
      .def_readonly("seconds", &LoaderStats::seconds)
      .def("samples_per_second", &LoaderStats::samples_per_second)
      .def("wait_share", &LoaderStats::wait_share);

  py::class_<DataLoader, Stateful, std::shared_ptr<DataLoader>>(module, "DataLoader",
                                                                py::multiple_inheritance())
      .def(py::init([](const std::shared_ptr<data::Source>& source, const LoaderOptions& options) {
        return make_threaded<DataLoader>(source, options);
      }))
      .def("start", running(&DataLoader::start))
      .def("next", running(&DataLoader::next))
      .def("peek", running(&DataLoader::peek))
      .def("batch_key", running(&DataLoader::batch_key))
      .def("size", &DataLoader::size)
      .def("epoch", &DataLoader::epoch)
      .def("position", &DataLoader::position)
      .def("set_epoch", running(&DataLoader::set_epoch))
      .def("stats", &DataLoader::stats);
}

}  // namespace dlrt::bindings
