#include "checkpoint/mirror/file_upload.h"

#include "checkpoint/format/file_check.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/listing.h"
#include "support/report.h"

namespace dlrt {

Sent send_files(Store& store, const RunDirectory& run, const SendRequest& request,
                const std::stop_token& stop) {
  FileSystem& disk = run.disk();
  const Path checkpoint = run.path() / request.id.name();
  if (disk.list(checkpoint).empty()) return {};  // Listing also makes NFS look again.
  const auto is_called_off = [&] { return stop.stop_requested(); };
  Sent sent;
  std::vector<Upload> uploads{{.key = key_of(request.id, uploaded_name), .text = "\n"}};
  try {
    FileCheck check(disk, checkpoint);
    const auto is_sound_there = [&](const std::string& file) {
      try {
        check.verify(file, Path(store.location) / key_of(request.id, file), is_called_off);
        return true;
      } catch (const CorruptionError& damage) {
        warn("{}, so it is uploaded again.", damage.what());
        return false;
      }
    };
    for (const Keys* files : {&request.lacking, &request.doubted}) {
      for (const std::string& file : *files) {
        const Path path = locate(disk, checkpoint, file);
        const auto status = disk.status(path);
        if (!status) continue;
        ++sent.files;
        if (files == &request.doubted && is_sound_there(file)) continue;
        check.verify(file, path, is_called_off);
        uploads.push_back({key_of(request.id, file), path});
        sent.bytes += status->bytes;
      }
    }
  } catch (const CorruptionError& damage) {
    return {.damage = damage.what()};
  }
  if (is_called_off()) fail("the upload was cancelled");
  if (uploads.size() > 1) store.put(uploads, stop);
  return sent;
}

}  // namespace dlrt
