#include "dlrt/images.h"

#include <cstdio>

// clang-format off: it needs <cstdio>.
#include <jpeglib.h>
// clang-format on
#include <png.h>

#include <random>

#include "dlrt/loader.h"
#include "helpers/helpers.h"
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

std::string jpeg_of(int width, int height, bool progressive) {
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
  jpeg_start_compress(&info, TRUE);
  std::vector<uint8_t> pixels = ramps(width, height);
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

TEST(Images, ACropNeverChanges) {
  const auto [x, y] = data::frame(ImageTransform::train(224), 500, 375, 12345);
  EXPECT_THAT((std::array{x.begin, x.end, y.begin, y.end}), ElementsAre(150, 351, 45, 295));
  EXPECT_TRUE(x.reversed);
}

}  // namespace
}  // namespace dlrt::test
