#pragma once

#include <functional>
#include <string>

#include "data/input_file.h"

namespace dlrt::data {

/// A file in a tar archive.
struct TarMember {
  std::string name;
  uint64_t offset = 0;  ///< Of its data.
  uint64_t bytes = 0;
  /// Set if it is a link, or stored in pieces, and so has no data of its own in one place.
  enum class Form { Plain, HardLink, Unusable } form = Form::Plain;
  std::string target;  ///< A hard link's: the name of an earlier member.
};

/// Visits each file of an uncompressed archive in the ustar, GNU or pax format. Reads only headers.
void for_each_member(const InputFile& archive, const std::function<void(TarMember)>& visit);
/// The same for whole members that have been cut out of an archive.
void for_each_member(std::string_view members, const std::function<void(TarMember)>& visit);

}  // namespace dlrt::data
