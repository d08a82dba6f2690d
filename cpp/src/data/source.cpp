#include "dlrt/source.h"

#include "streaming/remote_samples.h"

namespace dlrt::data {

Layout Source::layout() const {
  return remote_ ? remote_->layout() : Layout{};
}

void Source::prefetch(std::span<const Sample> samples) const {
  if (remote_) remote_->prefetch(samples);
}

void Source::wait_for(std::span<const Sample> samples) const {
  if (remote_) remote_->wait_for(samples);
}

void Source::gather(std::span<const Sample> samples) const {
  if (remote_) remote_->gather(samples);
}

}  // namespace dlrt::data
