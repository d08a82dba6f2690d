#include "dlrt/images.h"

#include <cstdio>

// clang-format off: it needs <cstdio>.
#include <jpeglib.h>
// clang-format on
#include <png.h>

#include <cstring>
#include <random>

#include "dlrt/image_ops.h"
#include "dlrt/loader.h"
#include "helpers/helpers.h"
#include "images/decoder.h"
#include "images/geometry.h"

namespace dlrt::test {
namespace {

using data::ImageTransform;

/// Red counts the columns, and green the rows.
std::vector<uint8_t> ramps(int width, int height) {
  std::vector<uint8_t> pixels;
  for (int i = 0; i < width * height; ++i) {
    for (const int value : {4 * (i % width), 4 * (i / width), 7}) pixels.push_back(value);
  }
  return pixels;
}

std::string png_of(int width, int height) {
  png_image image{.version = PNG_IMAGE_VERSION, .format = PNG_FORMAT_RGB};
  image.width = width;
  image.height = height;
  png_alloc_size_t bytes = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string file(bytes, '\0');
  png_image_write_to_memory(&image, file.data(), &bytes, 0, ramps(width, height).data(), 0,
                            nullptr);
  return file.substr(0, bytes);
}

/// With `random`, of noise, and with any quality, subsampling, tables and restart markers.
std::string jpeg_of(int width, int height, bool progressive, std::mt19937* random = nullptr) {
  jpeg_error_mgr errors{};
  jpeg_compress_struct info{.err = jpeg_std_error(&errors)};
  jpeg_create_compress(&info);
  std::string file(1 << 16, '\0');
  auto* out = reinterpret_cast<uint8_t*>(file.data());
  unsigned long bytes = file.size();
  jpeg_mem_dest(&info, &out, &bytes);
  info.image_width = width;
  info.image_height = height;
  info.input_components = 3;
  info.in_color_space = JCS_RGB;
  jpeg_set_defaults(&info);
  if (progressive) jpeg_simple_progression(&info);
  std::vector<uint8_t> pixels = ramps(width, height);
  if (random != nullptr) {
    const auto below = [&](int limit) { return static_cast<int>((*random)() % limit); };
    jpeg_set_quality(&info, 100 - below(10) * below(10), TRUE);
    info.comp_info[0].h_samp_factor = 1 + below(2);
    info.comp_info[0].v_samp_factor = 1 + below(info.comp_info[0].h_samp_factor);
    info.optimize_coding = below(2);
    info.restart_interval = below(2) * below(9);
    const int noise = 1 + below(256);
    for (uint8_t& value : pixels) value += below(noise);
  }
  jpeg_start_compress(&info, TRUE);
  for (uint8_t* row = pixels.data(); info.next_scanline < info.image_height;
       row += ptrdiff_t{3} * width) {
    jpeg_write_scanlines(&info, &row, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  return file.substr(0, bytes);
}

TEST(Images, ANativeProgramLoadsAFolderOnThreads) {
  const TemporaryDirectory root;
  root.write("cat/a.png", png_of(40, 20));
  root.write("dog/b.jpg", jpeg_of(40, 20, false));
  ImageTransform transform = ImageTransform::eval(8, 20);
  transform.normalize = ImageTransform::Normalize::None;
  const auto images = std::make_shared<data::ImageFolder>(root.path, data::ImageOptions{transform});
  EXPECT_THAT(images->classes(), ElementsAre("cat", "dog"));

  DataLoader loader(images, {.num_workers = 2});
  int64_t label = 0;
  for (const Batch& batch : loader) {
    EXPECT_EQ(batch[1].item<int64_t>(), label);
    EXPECT_NEAR(batch[0][0][0][3][5].item<int>(), 4 * (16 + 5), 3 * label);
    EXPECT_NEAR(batch[0][0][1][3][5].item<int>(), 4 * (6 + 3), 3 * label);
    ++label;
  }
  EXPECT_EQ(label, 2);
}

TEST(Images, ADamagedFileGivesAnImageOrAnErrorThatNamesIt) {
  const TemporaryDirectory root;
  root.write("a/x.jpg", "");
  std::mt19937_64 random(0);
  const std::array files{png_of(33, 21), jpeg_of(33, 21, false), jpeg_of(33, 21, true)};
  int refused = 0;
  for (int round = 0; round < 600; ++round) {
    std::string file = files.at(round % files.size());
    for (int i = 0; i < round % 4; ++i) file[random() % file.size()] = static_cast<char>(random());
    root.write("a/x.jpg", file);
    ImageTransform transform = ImageTransform::train(1 + round % 7);
    transform.reduced_decode = round % 5 < 2;
    transform.interpolation = static_cast<ImageTransform::Interpolation>(random() % 2);
    const data::ImageOptions options{.transform = transform, .max_pixels = 100'000};
    try {
      DataLoader(std::make_shared<data::ImageFolder>(root.path, options), {.seed = random()})
          .peek();
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("x.jpg"));
      EXPECT_NE(round % 4, 0) << "an undamaged file";
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

TEST(Images, AProgramAddsOperationsOfItsOwnAndMoreViews) {
  const TemporaryDirectory root;
  root.write("cat/a.png", png_of(40, 20));
  ImageTransform transform = ImageTransform::eval(8, 20);
  transform.normalize = ImageTransform::Normalize::None;
  transform.operations = {data::ops::Solarize{0}, [](data::Image& image, data::Draws& draws) {
                            *image.pixels().plane(2) = 100 + draws.up_to(0);
                          }};
  data::ImageOptions options{.transform = transform,
                             .more_views = {ImageTransform::of(2, 3, {data::ops::Resize{2, 3}})}};
  const Batch batch = DataLoader(std::make_shared<data::ImageFolder>(root.path, options)).peek();
  EXPECT_EQ(batch[0][0][2][0][0].item<int>(), 100);
  EXPECT_EQ(batch[0][0][2][0][1].item<int>(), 255 - 7);
  EXPECT_THAT(batch[1].sizes(), ElementsAre(1, 3, 2, 3));

  options.more_views[0].operations.clear();
  EXPECT_THROW(DataLoader(std::make_shared<data::ImageFolder>(root.path, options)).peek(),
               std::invalid_argument);
}

/// By libjpeg alone. Empty if it gives up.
std::vector<uint8_t> by_libjpeg(const std::string& file) {
  jpeg_error_mgr errors{};
  jpeg_decompress_struct info{.err = jpeg_std_error(&errors)};
  errors.error_exit = [](j_common_ptr) { throw Error("damaged"); };
  errors.emit_message = [](j_common_ptr, int) {};
  jpeg_create_decompress(&info);
  std::vector<uint8_t> pixels;
  try {
    jpeg_mem_src(&info, reinterpret_cast<const uint8_t*>(file.data()), file.size());
    jpeg_read_header(&info, TRUE);
    jpeg_start_decompress(&info);
    pixels.resize(size_t{3} * info.output_width * info.output_height);
    for (uint8_t* row = pixels.data(); info.output_scanline < info.output_height;
         row += size_t{3} * info.output_width)
      jpeg_read_scanlines(&info, &row, 1);
  } catch (const Error&) {
    pixels.clear();
  }
  jpeg_destroy_decompress(&info);
  return pixels;
}

TEST(Images, AnyPartOfAJpegHasLibjpegsOwnPixelsEvenIfItsDataIsDamaged) {
  constexpr int64_t width = 61;
  constexpr int64_t height = 45;
  std::mt19937 random(0);
  for (int round = 0; round < 1500; ++round) {
    std::string file = jpeg_of(width, height, false, &random);
    const size_t start = file.rfind("\xff\xda") + 14;
    if (round % 2 == 1) file[start + random() % (file.size() - start - 2)] ^= 1 << random() % 8;
    const std::vector<uint8_t> expected = by_libjpeg(file);
    if (expected.empty()) continue;
    data::Region part{static_cast<int64_t>(random() % width),
                      static_cast<int64_t>(random() % height)};
    part.width = 1 + random() % (width - part.x);
    part.height = 1 + random() % (height - part.y);
    std::vector<uint8_t> buffer;
    const data::Pixels pixels = data::open_jpeg(file)->decode(part, buffer);
    for (int64_t y = 0; y < part.height; ++y) {
      ASSERT_EQ(std::memcmp(pixels.data + y * pixels.stride,
                            &expected[3 * ((part.y + y) * width + part.x)], 3 * part.width),
                0)
          << round;
    }
  }
}

TEST(Images, ACropNeverChanges) {
  const ImageTransform train = ImageTransform::train(224);
  data::Draws draws(12345);
  EXPECT_TRUE(draws.chance(train.flip));
  const auto [x, y, width, height] = data::random_region(train.scale, train.ratio, 500, 375, draws);
  EXPECT_THAT((std::array{x, x + width, y, y + height}), ElementsAre(150, 351, 45, 295));
}

}  // namespace
}  // namespace dlrt::test
