#include "images/jpeg_scan.h"

#include <memory>
#include <span>

namespace dlrt::data {
namespace {

/// How libjpeg's `jpeg_entropy_decoder` has begun since version 6. Not every system has jpegint.h.
struct EntropyMethods {
  void (*start_pass)(j_decompress_ptr);
  boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW*);
};

BaselineScan& own_scan() {
  thread_local const auto scan = std::make_unique<BaselineScan>();
  return *scan;
}

}  // namespace

void BaselineScan::take_over(jpeg_decompress_struct& info, std::string_view data, JDIMENSION left,
                             JDIMENSION columns) {
  BaselineScan& scan = own_scan();
  if (!scan.open(info, data)) return;
  const JDIMENSION pixels =
      DCTSIZE * (info.comps_in_scan == 1 ? 1 : info.max_h_samp_factor) / info.scale_denom;
  scan.first_column_ = left / pixels;
  scan.end_column_ = (left + columns + pixels - 1) / pixels;
  reinterpret_cast<EntropyMethods*>(info.entropy)->decode_mcu = [](j_decompress_ptr own,
                                                                   JBLOCKROW* blocks) -> boolean {
    own_scan().read_unit(*own, blocks);
    return TRUE;
  };
}

bool BaselineScan::open(const jpeg_decompress_struct& info, std::string_view data) {
  if (info.progressive_mode != FALSE || info.arith_code != FALSE || info.data_precision != 8 ||
      info.comps_in_scan != info.num_components || info.Ss != 0 || info.Se != DCTSIZE2 - 1)
    return false;
  for (const jpeg_component_info* component : std::span(info.cur_comp_info, info.comps_in_scan)) {
    const JHUFF_TBL* dc = info.dc_huff_tbl_ptrs[component->dc_tbl_no];
    const JHUFF_TBL* ac = info.ac_huff_tbl_ptrs[component->ac_tbl_no];
    if (!dc_tables_.at(component->dc_tbl_no).build(dc->bits, dc->huffval, /*is_dc=*/true) ||
        !ac_tables_.at(component->ac_tbl_no).build(ac->bits, ac->huffval, /*is_dc=*/false))
      return false;
  }
  const size_t units = size_t{info.MCUs_per_row} * info.MCU_rows_in_scan;
  units_an_interval_ = info.restart_interval != 0 ? info.restart_interval : units;
  left_in_interval_ = intervals_begun_ = column_ = 0;
  return reader_.open(data, (units + units_an_interval_ - 1) / units_an_interval_);
}

/// libjpeg passes no blocks for the rows that it skips.
void BaselineScan::read_unit(const jpeg_decompress_struct& info, JBLOCKROW* blocks) {
  if (left_in_interval_ == 0) {
    reader_.start_interval(intervals_begun_++);
    left_in_interval_ = units_an_interval_;
    dc_ = {};
  }
  --left_in_interval_;
  const bool is_needed = blocks != nullptr && column_ >= first_column_ && column_ < end_column_;
  if (++column_ == info.MCUs_per_row) column_ = 0;
  for (int block = 0; block < info.blocks_in_MCU; ++block) {
    const int number = info.MCU_membership[block];
    const jpeg_component_info& component = *info.cur_comp_info[number];
    if (!reader_.read_block(dc_tables_[component.dc_tbl_no], ac_tables_[component.ac_tbl_no],
                            dc_[number], is_needed ? *blocks[block] : nullptr))
      throw Damaged();  // NOLINT(bugprone-std-exception-baseclass): nothing else may catch it.
  }
}

}  // namespace dlrt::data
