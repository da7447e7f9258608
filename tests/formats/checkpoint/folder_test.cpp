#include "formats/checkpoint/folder.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <set>

#include "formats/checkpoint/safetensors.h"
#include "tests/formats/base/file_helpers.h"
#include "tests/support/temp_folder.h"

namespace {

bool can_exchange = true;
int calls_until_kill = -1;

void count_call() {
  if (calls_until_kill == 0) raise(SIGKILL);
  if (calls_until_kill > 0) --calls_until_kill;
}

}  // namespace

// These stand in for the C library's, to play a file system without exchange, and to kill a save
// before each of its writes, syncs, renames and removals in turn.
extern "C" {
#pragma GCC visibility push(default)
int renameat2(int from_folder, const char* from, int to_folder, const char* to,
              unsigned flags) noexcept {
  count_call();
  if (flags != 0 && !can_exchange) {
    errno = EINVAL;
    return -1;
  }
  return static_cast<int>(syscall(SYS_renameat2, from_folder, from, to_folder, to, flags));
}
int rename(const char* from, const char* to) noexcept {
  return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}
int unlinkat(int folder, const char* name, int flags) noexcept {
  count_call();
  return static_cast<int>(syscall(SYS_unlinkat, folder, name, flags));
}
int fsync(int) {
  count_call();
  return 0;
}
ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  count_call();
  return syscall(SYS_pwrite64, file, bytes, count, offset);
}
#pragma GCC visibility pop
}

namespace rankscope::checkpoint {
namespace {

namespace fs = std::filesystem;
using test::read_file;
using test::refusal;
using test::write_file;
using testing::HasSubstr;
using Names = std::set<std::string>;

// The step goes into all three files, so that a mixture shows.
void save(const fs::path& folder, int64_t step, int64_t values = 1) {
  CheckpointWriter writer(folder);
  SafetensorsWriter weights(writer.staging() / weights_file, {{"step", {values}}});
  weights.append("step", std::vector(values, static_cast<float>(step)));
  weights.finish();
  writer.commit({Family::llama, step, 4, 4, 1, 1, 1, 4}, {.step = step});
}

int64_t saved_step(const fs::path& folder) {
  const int64_t step = read_trainer_state(folder).value().step;
  EXPECT_EQ(read_model_config(folder).vocab_size, step);
  float value = 0;
  SafetensorsReader(find_checkpoint(folder) / weights_file).read("step", {}, {&value, 1});
  EXPECT_EQ(value, step);
  return step;
}

Names names_in(const fs::path& folder) {
  Names names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

template <typename Action>
int status_of_child(Action action) {
  const pid_t child = fork();
  if (child == 0) _exit(action());
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

class FolderTest : public testing::Test {
 protected:
  void TearDown() override { can_exchange = true; }
  test::TempFolder parent;
  const fs::path folder = parent / "run";
};

TEST_F(FolderTest, KeepsTheTrainerState) {
  EXPECT_EQ(read_trainer_state(parent.path()), std::nullopt);
  const TrainerState state{7, 6, 32768, 3, 128, 8, "données/\"x\"", UINT64_MAX};
  CheckpointWriter writer(folder);
  EXPECT_THROW(writer.commit({}, state), std::logic_error);
  SafetensorsWriter(writer.staging() / weights_file, {}).finish();
  writer.commit({}, state);
  EXPECT_EQ(read_trainer_state(folder), state);
  write_file(folder / state_file, R"({"version": 2})");
  EXPECT_THAT(refusal([&] { read_trainer_state(folder); }), HasSubstr("version 2"));
}

TEST_F(FolderTest, AKillAtAnyMomentLeavesTheOldCheckpointOrTheNew) {
  for (const bool exchange : {true, false}) {
    can_exchange = exchange;
    std::set<int64_t> outcomes;
    bool met_spare_name = false;
    for (int calls = 0;; ++calls) {
      save(folder, 1);
      ASSERT_EQ(names_in(parent.path()), Names{"run"});
      if (calls == 0) write_file(folder / "tokenizer.json", "mine");
      const int status = status_of_child([&] {
        calls_until_kill = calls;
        save(folder, 2);
        return 0;
      });
      ASSERT_EQ(read_file(find_checkpoint(folder) / "tokenizer.json"), "mine");
      if (status == 0) break;
      ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
      outcomes.insert(saved_step(folder));
      met_spare_name = met_spare_name || !fs::exists(folder);
    }
    EXPECT_EQ(saved_step(folder), 2);
    EXPECT_EQ(outcomes, (std::set<int64_t>{1, 2}));
    EXPECT_EQ(met_spare_name, !exchange);
  }
}

TEST_F(FolderTest, AFailedWriteLeavesTheOldCheckpoint) {
  save(folder, 1);
  const int status = status_of_child([&] {
    const rlimit limit{4096, 4096};
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
    return refusal([&] { save(folder, 2, 10000); }).ends_with("File too large") ? 0 : 1;
  });
  EXPECT_EQ(status, 0);
  EXPECT_EQ(saved_step(folder), 1);
  EXPECT_EQ(names_in(parent.path()), Names{"run"});
}

TEST_F(FolderTest, KeepsTheUsersFilesButNotAStaleOptimizerState) {
  save(folder, 1);
  fs::create_directory(folder / "notes");
  write_file(folder / "notes/today", "mine");
  fs::create_symlink("nowhere", folder / "link");
  write_file(folder / optimizer_file, "stale");
  save(folder, 2);
  EXPECT_EQ(names_in(folder), (Names{config_file, weights_file, state_file, "notes", "link"}));
  EXPECT_EQ(read_file(folder / "notes/today"), "mine");
}

TEST_F(FolderTest, NeverReplacesAnythingElse) {
  const std::string notes = write_file(parent / "notes", "mine");
  EXPECT_THAT(refusal([&] { save(notes, 1); }), HasSubstr("this is a file"));
  EXPECT_THAT(refusal([&] { save(notes + "/run", 1); }), HasSubstr("cannot save a checkpoint"));

  CheckpointWriter writer(folder);
  SafetensorsWriter(writer.staging() / weights_file, {}).finish();
  fs::create_directory(folder);
  write_file(folder / weights_file, "downloaded");
  EXPECT_THAT(refusal([&] { check_save_folder(folder); }), HasSubstr("not a Rankscope checkpoint"));
  EXPECT_THAT(refusal([&] { writer.commit({}, {}); }), HasSubstr("not a Rankscope checkpoint"));
  EXPECT_EQ(read_file(folder / weights_file), "downloaded");
}

TEST_F(FolderTest, RefusesTheWorkingDirectory) {
  const int status = status_of_child([&] {
    fs::current_path(parent.path());
    return refusal([] { check_save_folder("."); }).ends_with("a folder inside it") ? 0 : 1;
  });
  EXPECT_EQ(status, 0);
}

TEST_F(FolderTest, SavesThroughLinksIntoEmptyFoldersAndBelowMissingOnes) {
  fs::create_directory(folder);
  fs::create_directory_symlink("run", parent / "latest");
  save(parent / "latest/", 1);
  EXPECT_TRUE(fs::is_symlink(parent / "latest"));
  EXPECT_EQ(saved_step(folder), 1);
  save(parent / "a/b/c/", 2);
  EXPECT_EQ(saved_step(parent / "a/b/c"), 2);
}

TEST_F(FolderTest, OneSaveAtATime) {
  const CheckpointWriter first(folder);
  EXPECT_THAT(refusal([&] { save(folder, 1); }), HasSubstr("another process"));
  EXPECT_TRUE(fs::exists(first.staging()));
}

}  // namespace
}  // namespace rankscope::checkpoint
