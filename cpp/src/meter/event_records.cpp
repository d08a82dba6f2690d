#include "meter/event_records.h"

#include <array>
#include <bit>
#include <string_view>

namespace dlrt::meter {
namespace {

// Field numbers in TensorFlow's event.proto and summary.proto.
enum class ProtoField : uint8_t {
  WallTime = 1,
  Step = 2,
  FileVersion = 3,
  Summary = 5,
  SessionLog = 7,
  SessionStatus = 1,
  SummaryValue = 1,
  Tag = 1,
  SimpleValue = 2
};
enum class WireType : uint8_t { Varint = 0, Fixed64 = 1, Bytes = 2, Fixed32 = 5 };
constexpr uint64_t session_start = 1;

constexpr auto crc32c_table = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82f63b78 : 0);
    table[byte] = crc;
  }
  return table;
}();

std::string little_endian(std::unsigned_integral auto value) {
  std::string bytes;
  for (size_t index = 0; index < sizeof value; ++index)
    bytes += static_cast<char>(value >> (8 * index));
  return bytes;
}

std::string masked_crc32c(std::string_view bytes) {
  uint32_t crc = ~uint32_t{0};
  for (const unsigned char byte : bytes) crc = (crc >> 8) ^ crc32c_table[(crc ^ byte) & 0xff];
  return little_endian(std::rotr(~crc, 15) + uint32_t{0xa282ead8});
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string proto_field(ProtoField field, WireType type, const std::string& bytes) {
  return varint(static_cast<uint64_t>(field) << 3 | static_cast<uint64_t>(type)) +
         (type == WireType::Bytes ? varint(bytes.size()) : "") + bytes;
}

std::string framed_event(double time, int64_t step, ProtoField kind, const std::string& content) {
  const std::string event = proto_field(ProtoField::WallTime, WireType::Fixed64,
                                        little_endian(std::bit_cast<uint64_t>(time))) +
                            proto_field(ProtoField::Step, WireType::Varint, varint(step)) +
                            proto_field(kind, WireType::Bytes, content);
  const std::string length = little_endian(uint64_t{event.size()});
  return length + masked_crc32c(length) + event + masked_crc32c(event);
}

}  // namespace

std::string first_event_records(double time) {
  return framed_event(time, 0, ProtoField::FileVersion, "brain.Event:2") +
         framed_event(
             time, 0, ProtoField::SessionLog,
             proto_field(ProtoField::SessionStatus, WireType::Varint, varint(session_start)));
}

std::string event_record(const CurvePoint& point) {
  std::string summary;
  for (const auto& [name, value] : point.values) {
    const std::string scalar = little_endian(std::bit_cast<uint32_t>(static_cast<float>(value)));
    summary += proto_field(ProtoField::SummaryValue, WireType::Bytes,
                           proto_field(ProtoField::Tag, WireType::Bytes, name) +
                               proto_field(ProtoField::SimpleValue, WireType::Fixed32, scalar));
  }
  return framed_event(point.time, point.step, ProtoField::Summary, summary);
}

}  // namespace dlrt::meter
