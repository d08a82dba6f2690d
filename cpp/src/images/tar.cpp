#include "images/tar.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <map>
#include <optional>

#include "support/report.h"

namespace dlrt::data {
namespace {

constexpr size_t tar_block = 512;

std::string_view until_null(std::string_view field) {
  return field.substr(0, field.find('\0'));
}

std::optional<uint64_t> number_in_text(std::string_view text, int base) {
  uint64_t value = 0;
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  const bool is_number = std::from_chars(text.begin(), text.end(), value, base).ec == std::errc();
  return is_number ? std::optional(value) : std::nullopt;
}

/// Octal text; or binary, for a size of 8 GiB and over.
uint64_t size_field(std::string_view field) {
  if (field[0] != '\x80') return number_in_text(field, 8).value_or(0);
  uint64_t value = 0;
  for (const char byte : field.substr(4)) value = value << 8 | static_cast<uint8_t>(byte);
  return value;
}

bool has_right_checksum(std::string_view header) {
  uint64_t sum = 0;
  for (size_t i = 0; i < tar_block; ++i) {
    sum += i >= 148 && i < 156 ? ' ' : static_cast<uint8_t>(header[i]);
  }
  return number_in_text(header.substr(148, 8), 8) == sum;
}

/// pax's records, each of them "LENGTH key=value\n".
void read_records(std::string_view text, std::map<std::string, std::string>& records) {
  while (!text.empty() && text[0] != '\0') {
    const uint64_t length = number_in_text(text, 10).value_or(0);
    const std::string_view record = text.substr(0, length);
    const size_t space = record.find(' ');
    const size_t equals = record.find('=', space);
    if (length > text.size() || equals == std::string_view::npos) {
      fail("one of its pax headers is damaged. Copy it again.");
    }
    records[std::string(record.substr(space + 1, equals - space - 1))] =
        record.substr(equals + 1, length - equals - 2);
    text.remove_prefix(length);
  }
}

[[noreturn]] void refuse_header(std::string_view header, uint64_t offset) {
  if (offset > 0) fail("its header at byte {} is damaged. Copy it again.", offset);
  for (const std::string_view magic : {"\x1f\x8b", "BZh", "\xfd\x37zXZ", "\x28\xb5\x2f\xfd"}) {
    if (header.starts_with(magic)) {
      fail("it is compressed, which does not allow random access. Decompress it to a plain .tar.");
    }
  }
  fail("it is not a tar file. Check the pattern.");
}

/// Zeros end an archive, and fill its last record. More, or anything after them, is a hole.
void check_end(const auto& archive, uint64_t offset) {
  constexpr uint64_t usual_record = 10240;
  constexpr uint64_t largest_record = 4 << 20;
  const uint64_t size = archive.size();
  const uint64_t filling = size - offset - std::min<uint64_t>(size - offset, 2 * tar_block);
  constexpr uint64_t tape_record = 126 * tar_block;
  // A small archive may be one record of any size.
  bool is_end = filling < usual_record || size <= 64 << 10 ||
                (filling < tape_record && size % tape_record == 0) ||
                (filling < largest_record && size % std::bit_ceil(filling + 1) == 0);
  if (is_end) {
    std::string rest(size - offset, '\0');
    archive.read(offset, rest);
    is_end = rest.find_first_not_of('\0') == std::string::npos;
  }
  if (!is_end) {
    fail(
        "it has a block of zeros instead of a header at byte {} of {}, which would hide the "
        "samples after it. Copy it again. If it is several archives joined with cat, join them "
        "with tar --concatenate instead.",
        offset, size);
  }
}

/// Members in memory, followed by the zeros that would end an archive.
struct TarExcerpt {
  std::string_view members;

  uint64_t size() const { return round_up(members.size(), tar_block) + 2 * tar_block; }
  void read(uint64_t offset, std::span<char> into) const {
    std::ranges::fill(into, '\0');
    if (offset < members.size()) members.copy(into.data(), into.size(), offset);
  }
};

void visit_members(const auto& archive, const std::function<void(TarMember)>& visit) {
  std::map<std::string, std::string> records;  // What earlier headers said of the next member.
  std::array<char, tar_block> block{};
  const std::string_view header(block.data(), block.size());
  for (uint64_t offset = 0;;) {
    if (offset == 0 && archive.size() < tar_block) {
      archive.read(0, std::span(block).first(archive.size()));
      refuse_header(header, 0);
    }
    archive.read(offset, block);  // So an archive that lacks its empty last block is cut short.
    if (header.find_first_not_of('\0') == std::string_view::npos) return check_end(archive, offset);
    if (!has_right_checksum(header)) refuse_header(header, offset);

    const char type = header[156];
    const bool describes_next = type == 'x' || type == 'L' || type == 'K';
    TarMember member{.offset = offset + tar_block, .bytes = size_field(header.substr(124, 12))};
    if (const auto size = records.find("size"); size != records.end() && !describes_next) {
      member.bytes = number_in_text(size->second, 10).value_or(0);
    }
    if (type == '1' || type == '2' || type == '5') member.bytes = 0;
    if (member.bytes > archive.size() - member.offset) fail("it is truncated. Copy it again.");
    offset = member.offset + round_up(member.bytes, tar_block);

    if (describes_next) {
      if (member.bytes > 1 << 24) refuse_header(header, member.offset - tar_block);
      std::string text(member.bytes, '\0');
      archive.read(member.offset, text);
      if (type == 'x') {
        read_records(text, records);
      } else {
        records[type == 'L' ? "path" : "linkpath"] = until_null(text);
      }
      continue;
    }

    member.name = until_null(header.substr(0, 100));
    // GNU's own format keeps other things where ustar has the start of a long name.
    if (until_null(header.substr(257, 6)) == "ustar" && header[345] != '\0') {
      member.name = fmt::format("{}/{}", until_null(header.substr(345, 155)), member.name);
    }
    member.target = until_null(header.substr(157, 100));
    if (records.contains("path")) member.name = records["path"];
    if (records.contains("linkpath")) member.target = records["linkpath"];
    if (type == '1') member.form = TarMember::Form::HardLink;
    if (type == '2' || type == 'S' || records.contains("GNU.sparse.major")) {
      member.form = TarMember::Form::Unusable;
    }
    records.clear();
    if (std::string_view("0127S\0", 6).find(type) != std::string_view::npos)
      visit(std::move(member));
  }
}

}  // namespace

void for_each_member(const InputFile& archive, const std::function<void(TarMember)>& visit) {
  visit_members(archive, visit);
}

void for_each_member(std::string_view members, const std::function<void(TarMember)>& visit) {
  visit_members(TarExcerpt{members}, visit);
}

}  // namespace dlrt::data
