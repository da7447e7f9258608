#include "formats/trace/folder.h"

#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <system_error>

#include "formats/base/descriptor.h"
#include "formats/base/input_error.h"

namespace rankscope::trace {
namespace {

namespace fs = std::filesystem;

// Permission bits say nothing of read-only mounts, quotas or root, so try it.
std::string why_unwritable(const fs::path& folder) {
  std::string probe = folder / ".probe-XXXXXX";
  if (Descriptor(mkstemp(probe.data())).get() < 0) {
    const std::string reason = std::generic_category().message(errno);
    return "cannot write a trace in " + folder.string() + ": " + reason;
  }
  unlink(probe.c_str());
  return {};
}

// As opposed to a name that can be no folder anywhere.
bool is_the_disks_fault(const std::error_code& error) {
  return error == std::errc::read_only_file_system || error == std::errc::permission_denied ||
         error == std::errc::operation_not_permitted || error == std::errc::no_space_on_device ||
         error.value() == EDQUOT;
}

}  // namespace

bool is_network_file_system(const fs::path& folder) {
  constexpr auto types = std::to_array<uint32_t>({
      0x00006969,  // NFS
      0x0bd00bd0,  // Lustre
      0x47504653,  // GPFS
      0x19830326,  // BeeGFS
      0x00c36400,  // Ceph
      0xff534d42,  // CIFS
      0xfe534d42,  // SMB2
      0x01021997,  // 9P
      0x65735546,  // FUSE
  });
  struct statfs status{};
  return statfs(folder.c_str(), &status) == 0 &&
         std::ranges::count(types, static_cast<uint32_t>(status.f_type)) != 0;
}

TraceFiles list_trace_files(const fs::path& folder) {
  TraceFiles files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code vanished;
    if (!entry->is_regular_file(vanished)) continue;
    const std::string extension = entry->path().extension();
    if (extension == segment_extension) files.segments.push_back(entry->path());
    if (extension == ring_extension) files.rings.push_back(entry->path());
  }
  if (error == std::errc::no_such_file_or_directory) {
    throw InputError(folder.string() + " does not exist");
  }
  if (error == std::errc::not_a_directory) {
    throw InputError(folder.string() + " is a file, and a trace is a folder");
  }
  if (error) throw InputError("cannot read " + folder.string() + ": " + error.message());
  std::ranges::sort(files.segments);
  std::ranges::sort(files.rings);
  return files;
}

std::string prepare_trace_folder(const fs::path& folder, bool overwrite) {
  if (folder.empty()) throw InputError("the trace folder's name is empty");
  std::error_code error;
  if (!fs::exists(folder, error)) {
    fs::create_directories(folder, error);
    if (error) {
      std::string why =
          "cannot create the trace folder " + folder.string() + ": " + error.message();
      if (is_the_disks_fault(error)) return why;
      throw InputError(why);
    }
  }
  const TraceFiles files = list_trace_files(folder);
  if (!overwrite && !(files.segments.empty() && files.rings.empty())) {
    throw InputError(folder.string() +
                     " already holds a trace: choose another folder, or pass --overwrite");
  }
  for (const auto* list : {&files.segments, &files.rings}) {
    for (const fs::path& file : *list) {
      fs::remove(file, error);
      if (error) throw InputError("cannot delete " + file.string() + ": " + error.message());
    }
  }
  return why_unwritable(folder);
}

}  // namespace rankscope::trace
