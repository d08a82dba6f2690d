#include "dlrt/mixture.h"

#include <ATen/ops/equal.h>
#include <ATen/ops/ones.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "data/stream_order.h"
#include "streaming/remote_samples.h"
#include "support/hash.h"
#include "support/report.h"

namespace dlrt::data {
namespace {

/// What the source makes of a batch of one sample of ones.
std::vector<at::Tensor> finished_ones(const Source& source) {
  std::vector<at::Tensor> batch;
  for (const Field& field : source.fields())
    batch.push_back(at::ones(field.shape, field.dtype).unsqueeze(0));
  source.finish(batch);
  return batch;
}

bool has_same_fields(const Source& a, const Source& b) {
  return std::ranges::equal(a.fields(), b.fields(), [](const Field& x, const Field& y) {
    return x.dtype == y.dtype && x.shape == y.shape;
  });
}

}  // namespace

Mixture::Mixture(std::vector<std::shared_ptr<const Source>> sources,
                 const std::vector<double>& weights, int64_t length)
    : sources_(std::move(sources)), length_(length), layout_{.is_mixture = true} {
  require(!sources_.empty() && weights.size() == sources_.size(),
          "a mixture needs a weight for each source, but has {} source(s) and {} weight(s)",
          sources_.size(), weights.size());
  require(std::ranges::all_of(weights, [](double each) { return each >= 0 && each <= 1e100; }) &&
              std::ranges::max(weights) > 0,
          "weights must be 0 or more, and not all 0, but are {}", weights);
  require(length >= 1, "length must be at least 1, not {}", length);
  std::vector<const RemoteSamples*> streams;
  for (size_t i = 0; i < sources_.size(); ++i) {
    require(sources_[i] != nullptr && sources_[i]->size() > 0, "source {} of the mixture is empty",
            i);
    const Layout own = sources_[i]->layout();
    require(!own.is_mixture, "a mixture cannot hold another. Give it the other's sources instead.");
    layout_.parts.push_back(own.parts.empty() ? Layout::Part{sources_[i]->size()} : own.parts[0]);
    layout_.parts.back().weight = weights[i];
    if (const std::vector<std::string> places = sources_[i]->locations(); !places.empty())
      layout_.parts.back().name = short_hash_of(fmt::format("{}", places));
    if (weights[i] > 0 && sources_[i]->remote() != nullptr)
      streams.push_back(sources_[i]->remote());
  }
  RemoteSamples::require_room_for(streams);
}

bool Mixture::has_alike_sources() const {
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) {
    return a.dtype() == b.dtype() && a.strides() == b.strides() && at::equal(a, b);
  };
  const std::vector<at::Tensor> first = finished_ones(*sources_[0]);
  return std::ranges::all_of(sources_, [&](const auto& source) {
    return has_same_fields(*source, *sources_[0]) &&
           std::ranges::equal(finished_ones(*source), first, is_same);
  });
}

std::vector<Field> Mixture::fields() const {
  std::call_once(checked_, [&] {
    require(has_alike_sources(),
            "a mixture's sources must give tensors of the same shapes and types, normalized in the "
            "same place");
  });
  return sources_[0]->fields();
}

std::pair<size_t, int64_t> Mixture::locate(int64_t index) const {
  if (index < length_) {
    const auto [part, before] = Turns(layout_.parts).at(index);
    return {part, before % layout_.parts[part].size};
  }
  size_t part = 0;
  for (index -= length_; index >= layout_.parts.at(part).size; ++part)
    index -= layout_.parts[part].size;
  return {part, index};
}

std::vector<std::vector<Sample>> Mixture::split(std::span<const Sample> samples) const {
  std::vector<std::vector<Sample>> own(sources_.size());
  for (const Sample& sample : samples) {
    const auto [part, index] = locate(sample.index);
    own[part].push_back({index, sample.key});
  }
  return own;
}

void Mixture::read(std::span<const Sample> samples, std::span<std::byte* const> buffers) const {
  std::vector<size_t> bytes;
  for (const Field& field : fields())
    bytes.push_back(c10::multiply_integers(field.shape) * c10::elementSize(field.dtype));
  // Each source reads all its samples in one call, which a stream downloads side by side.
  const std::vector<std::vector<Sample>> own = split(samples);
  std::vector<std::byte*> places(buffers.begin(), buffers.end());
  std::vector<size_t> next;
  for (size_t part = 0, done = 0; part < own.size(); done += own[part++].size()) {
    next.push_back(done);
    for (size_t field = 0; field < bytes.size(); ++field)
      places[field] = buffers[field] + done * bytes[field];
    if (!own[part].empty()) sources_[part]->read(own[part], places);
  }
  // Then the rows are swapped into their places.
  std::vector<size_t> target(samples.size());
  for (size_t row = 0; row < samples.size(); ++row)
    target[next[locate(samples[row].index).first]++] = row;
  for (size_t row = 0; row < target.size(); ++row) {
    for (size_t other = target[row]; other != row; other = target[row]) {
      for (size_t field = 0; field < bytes.size(); ++field) {
        std::byte* from = buffers[field] + row * bytes[field];
        std::swap_ranges(from, from + bytes[field], buffers[field] + other * bytes[field]);
      }
      std::swap(target[row], target[other]);
    }
  }
}

void Mixture::finish(std::vector<at::Tensor>& batch) const {
  sources_[0]->finish(batch);
}

void Mixture::prefetch(std::span<const Sample> samples) const {
  const auto own = split(samples);
  for (size_t part = 0; part < own.size(); ++part) sources_[part]->prefetch(own[part]);
}

void Mixture::wait_for(std::span<const Sample> samples) const {
  const auto own = split(samples);
  for (size_t part = 0; part < own.size(); ++part) sources_[part]->wait_for(own[part]);
}

}  // namespace dlrt::data
