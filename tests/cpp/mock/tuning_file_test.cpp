#include "tuning/tuning_file.h"

#include <random>
#include <thread>

#include "cuda/runtime/files.h"
#include "narrowmm/system.h"
#include "support/temporary_folder.h"
#include "tuning/winners.h"

namespace narrowmm::tuning {
namespace {

using State = FileContents::State;
using testing::ElementsAre;

Entry entry_for(const std::string& problem, const std::string& config = "config") {
  return {"card", version(), {problem, config, 1.5, 2.25}};
}

class TuningFile : public testing::Test {
 protected:
  void write(const std::string& text) { cuda::replace_file(path, text, cuda::Trust::kAnyFile); }
  static std::string text_of(const std::string& file) {
    return cuda::read_file(file, cuda::Trust::kAnyFile).value();
  }
  void TearDown() override { use_tuning_file(""); }

  TemporaryFolder folder;
  std::string path = folder.path() + "/sub/tuning.json";
};

TEST_F(TuningFile, MergesAndReplaces) {
  save_entry(path, entry_for("a"));
  save_entry(path, entry_for("b"));
  save_entry(path, entry_for("a", "better"));
  EXPECT_THAT(load_entries(path), ElementsAre(entry_for("b"), entry_for("a", "better")));
}

TEST_F(TuningFile, OtherCardsAndVersionsAreKeptButNotUsed) {
  const Entry old{"card", "0.0.1", {"a", "old"}};
  write(format_entries({old}));
  use_tuning_file(path);
  EXPECT_FALSE(has_winners());
  keep_winner("card", entry_for("a").result);
  use_tuning_file(path);
  EXPECT_EQ(find_winner("card", "a"), entry_for("a").result);
  EXPECT_FALSE(find_winner("other card", "a"));
  EXPECT_THAT(load_entries(path), ElementsAre(old, entry_for("a")));
}

TEST_F(TuningFile, ANewerFileIsLeftIntact) {
  const std::string newer = R"({"narrowmm_tuning": 2, "anything": 1})";
  write(newer);
  use_tuning_file(path);
  keep_winner("card", entry_for("a").result);
  EXPECT_TRUE(find_winner("card", "a"));
  EXPECT_EQ(text_of(path), newer);
}

TEST_F(TuningFile, ADamagedFileIsSetAside) {
  write("{\"narrowmm_tuning\": 1, \"entr");
  EXPECT_TRUE(load_entries(path).empty());
  save_entry(path, entry_for("a"));
  EXPECT_THAT(load_entries(path), ElementsAre(entry_for("a")));
  EXPECT_EQ(text_of(path + ".damaged"), "{\"narrowmm_tuning\": 1, \"entr");
}

TEST_F(TuningFile, ALinkIsFollowedAndAFolderIsLeftAlone) {
  write("");
  std::filesystem::create_symlink(path, folder.path() + "/link");
  save_entry(folder.path() + "/link", entry_for("a"));
  EXPECT_THAT(load_entries(path), ElementsAre(entry_for("a")));
  save_entry(folder.path() + "/sub", entry_for("b"));
  EXPECT_TRUE(load_entries(folder.path() + "/sub").empty());
  EXPECT_THAT(load_entries(path), ElementsAre(entry_for("a")));
}

TEST_F(TuningFile, ReadsAByteOrderMarkAndCrlf) {
  std::string text = "\xEF\xBB\xBF";
  for (const char c : format_entries({entry_for("a")}))
    text += c == '\n' ? "\r\n" : std::string(1, c);
  EXPECT_THAT(parse_entries(text).entries, ElementsAre(entry_for("a")));
}

TEST_F(TuningFile, RefusesWrongShapes) {
  const std::string deep = std::string(100000, '[') + std::string(100000, ']');
  const std::string start = R"({"narrowmm_tuning": 1, "entries": )";
  for (const std::string& text : {std::string("[]"), std::string("null"), deep, start + "{}}",
                                  start + "[1]}", start + "[{}]}", start + deep + "}",
                                  R"({"entries": [], "narrowmm_tuning": )" + deep + "}"}) {
    EXPECT_EQ(parse_entries(text).state, State::kDamaged) << text.substr(0, 60);
  }
}

TEST_F(TuningFile, WhateverParsesAfterRandomEditsSurvivesRewriting) {
  const std::string good = format_entries({entry_for("a")});
  const char* pieces[] = {"", "\"", "[", "}", ",", "-", "9", "1e999", "null", "\\u0000", "\xFF"};
  std::mt19937 random(1);
  int parsed = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text = good;
    for (int edit = 0; edit <= trial % 3; ++edit) {
      text.replace(random() % text.size(), random() % 4, pieces[random() % std::size(pieces)]);
    }
    const FileContents contents = parse_entries(text);
    ASSERT_EQ(contents.state == State::kGood, contents.fault.empty());
    ASSERT_EQ(parse_entries(format_entries(contents.entries)).entries, contents.entries);
    parsed += static_cast<int>(contents.entries.size());
  }
  EXPECT_GT(parsed, 100);
}

TEST_F(TuningFile, RacingWritersLoseNothing) {
  use_tuning_file(path);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([thread] {
      for (int i = 0; i < 4; ++i) {
        const std::string problem = std::to_string(thread * 4 + i);
        keep_winner("card", entry_for(problem).result);
        EXPECT_TRUE(find_winner("card", problem));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(load_entries(path).size(), 32);
}

}  // namespace
}  // namespace narrowmm::tuning
