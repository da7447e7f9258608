// What programs that were built against any version of rankscope.h rely on.
#include <elf.h>
#include <google/protobuf/descriptor.h>

#include <cstddef>
#include <map>
#include <regex>
#include <set>

#include "formats/trace/values.h"
#include "kernels/fingerprint/fingerprint.h"
#include "tests/recorder/fixture.h"

namespace rankscope::test {
namespace {

using testing::AnyOf;
using testing::Each;
using testing::StartsWith;

using Abi = RecorderTest;

std::string source(const char* path) { return read_file(std::filesystem::path(SOURCE_DIR) / path); }

// Each match's groups.
std::vector<std::smatch> find_all(const std::string& text, const char* pattern) {
  const std::regex expression(pattern);
  return {std::sregex_iterator(text.begin(), text.end(), expression), std::sregex_iterator()};
}

struct DynamicNames {
  std::set<std::string> exported;
  std::set<std::string> needed;
};

DynamicNames read_dynamic_names(const std::string& elf) {
  const auto table = [&]<typename Entry>(const Entry*, uint64_t offset, uint64_t bytes) {
    std::vector<Entry> entries(bytes / sizeof(Entry));
    std::memcpy(entries.data(), elf.data() + offset, bytes);
    return entries;
  };
  const Elf64_Ehdr file = table(static_cast<Elf64_Ehdr*>(nullptr), 0, sizeof(Elf64_Ehdr))[0];
  const auto sections =
      table(static_cast<Elf64_Shdr*>(nullptr), file.e_shoff, file.e_shnum * sizeof(Elf64_Shdr));
  DynamicNames names;
  for (const Elf64_Shdr& section : sections) {
    const auto name = [&](uint64_t at) { return &elf[sections[section.sh_link].sh_offset + at]; };
    if (section.sh_type == SHT_DYNSYM) {
      for (const Elf64_Sym& symbol :
           table(static_cast<Elf64_Sym*>(nullptr), section.sh_offset, section.sh_size)) {
        // The one absolute symbol is the version's name.
        const bool defined = symbol.st_shndx != SHN_UNDEF && symbol.st_shndx != SHN_ABS;
        if (defined && ELF64_ST_BIND(symbol.st_info) != STB_LOCAL) {
          names.exported.insert(name(symbol.st_name));
        }
      }
    } else if (section.sh_type == SHT_DYNAMIC) {
      for (const Elf64_Dyn& entry :
           table(static_cast<Elf64_Dyn*>(nullptr), section.sh_offset, section.sh_size)) {
        if (entry.d_tag == DT_NEEDED) names.needed.insert(name(entry.d_un.d_val));
      }
    }
  }
  return names;
}

TEST_F(Abi, LibraryExportsItsHeadersFunctionsAndNothingElse) {
  const std::string header = source("recorder/include/rankscope/rankscope.h");
  std::set<std::string> declared;
  for (const std::smatch& match : find_all(header, R"(\nRANKSCOPE_API [^(]* (rankscope_\w+)\()")) {
    declared.insert(match[1]);
  }
  EXPECT_THAT(declared, testing::Contains("rankscope_open"));
  EXPECT_EQ(read_dynamic_names(read_file(LIBRARY_FILE)).exported, declared);
  EXPECT_EQ(rankscope_abi_version(), RANKSCOPE_ABI_VERSION);
}

TEST_F(Abi, LibraryNeedsOnlyTheCLibrary) {
  const auto needed = read_dynamic_names(read_file(LIBRARY_FILE)).needed;
  EXPECT_THAT(needed, testing::Contains("libc.so.6"));
  // glibc before 2.34 comes in more parts.
  EXPECT_THAT(needed, Each(AnyOf(StartsWith("libc.so"), StartsWith("libm.so"), StartsWith("ld-"),
                                 StartsWith("libpthread.so"), StartsWith("libdl.so"))));
}

TEST_F(Abi, TheGuidesExampleInCRecordsItsTensor) {
  EXPECT_THAT(source("docs/recording.md"), testing::HasSubstr("tests/recorder/example.c"));
  const Child child([&] { execl(EXAMPLE_FILE, EXAMPLE_FILE, folder.path().c_str(), nullptr); });
  ASSERT_EQ(child.wait().exit_code, 0);
  const Contents contents = read();
  ASSERT_EQ(contents.records.size(), 3);
  EXPECT_EQ(contents.records[1].scope(), contents.records[0].id());
  EXPECT_EQ(contents.records[1].tensor().fingerprint().sum(), 21);
}

TEST_F(Abi, EnumerationsHaveTheSchemasValues) {
  const std::map<std::string, std::string> schema_prefixes = {
      {"LEVEL", "LEVEL"},      {"PHASE", "PHASE"},      {"SCOPE", "SCOPE_KIND"},
      {"OUTCOME", "OUTCOME"},  {"DTYPE", "DTYPE"},      {"DEVICE", "DEVICE_KIND"},
      {"ROLE", "TENSOR_ROLE"}, {"AXIS", "AXIS_ROLE"},   {"REDUCTION", "REDUCTION"},
      {"REDUCE", "REDUCE_OP"}, {"DEATH", "DEATH_KIND"}, {"COLLECTIVE", "COLLECTIVE_KIND"}};
  const std::string header = source("recorder/include/rankscope/rankscope.h");
  std::map<const google::protobuf::EnumDescriptor*, int> members;
  for (const std::smatch& match : find_all(header, R"(RANKSCOPE_([A-Z]+)(_\w+) = (\d+))")) {
    if (!schema_prefixes.contains(match[1])) continue;
    std::string name = schema_prefixes.at(match[1]) + match[2].str();
    if (name == "LEVEL_DEFAULT") name = "LEVEL_UNKNOWN";
    const auto* value = Record::descriptor()->file()->FindEnumValueByName(name);
    ASSERT_NE(value, nullptr) << name;
    EXPECT_EQ(value->number(), std::stoi(match[3])) << name;
    ++members[value->type()];
  }
  EXPECT_EQ(members.size(), schema_prefixes.size());
  for (const auto& [type, count] : members) EXPECT_EQ(type->value_count(), count) << type->name();
}

template <typename Enum>
constexpr bool agree(std::initializer_list<std::pair<Enum, int>> pairs) {
  return std::ranges::all_of(pairs, [](auto pair) { return int(pair.first) == pair.second; });
}

TEST_F(Abi, TheKernelsAgreeOnDtypesAxesAndKeys) {
  using enum kernels::DType;
  using enum kernels::AxisRole;
  static_assert(agree<kernels::DType>({{f32, RANKSCOPE_DTYPE_F32},
                                       {bf16, RANKSCOPE_DTYPE_BF16},
                                       {f16, RANKSCOPE_DTYPE_F16},
                                       {f64, RANKSCOPE_DTYPE_F64},
                                       {i8, RANKSCOPE_DTYPE_I8},
                                       {u8, RANKSCOPE_DTYPE_U8},
                                       {i16, RANKSCOPE_DTYPE_I16},
                                       {u16, RANKSCOPE_DTYPE_U16},
                                       {i32, RANKSCOPE_DTYPE_I32},
                                       {u32, RANKSCOPE_DTYPE_U32},
                                       {i64, RANKSCOPE_DTYPE_I64},
                                       {boolean, RANKSCOPE_DTYPE_BOOL},
                                       {f8_e4m3, RANKSCOPE_DTYPE_F8_E4M3},
                                       {f8_e5m2, RANKSCOPE_DTYPE_F8_E5M2}}));
  static_assert(agree<kernels::AxisRole>({{column, RANKSCOPE_AXIS_COLUMN},
                                          {row, RANKSCOPE_AXIS_ROW},
                                          {sample, RANKSCOPE_AXIS_SAMPLE},
                                          {position, RANKSCOPE_AXIS_POSITION},
                                          {token, RANKSCOPE_AXIS_TOKEN},
                                          {unkeyed, RANKSCOPE_AXIS_UNKEYED}}));
  static_assert(RANKSCOPE_TOKEN_KEY(0, 1, 0) == int64_t{1} << kernels::token_position_bits);
  static_assert(RANKSCOPE_TOKEN_KEY(1, 0, 0) == RANKSCOPE_TOKEN_KEY(0, 1, 0)
                                                    << kernels::token_sample_bits);
  // `dtype_traits` is indexed by these values.
  const auto width_in_name = [](std::string name) {
    name.erase(0, name.find_first_of("123456789"));
    return name.empty() ? size_t{1} : std::stoul(name) / 8;
  };
  for (int value = -1; value < 256; ++value) {
    const bool known = value > 0 && trace::DType_IsValid(value);
    const std::string name = known ? trace::DType_Name(static_cast<trace::DType>(value)) : "";
    SCOPED_TRACE(value);
    EXPECT_EQ(dtype_traits(value).bytes, known ? width_in_name(name) : 0);
    EXPECT_EQ(dtype_traits(value).is_integer, known && name.find('F') == std::string::npos);
  }
}

TEST_F(Abi, ShorterStructsReadAsZeros) {
  options.struct_size = offsetof(RankscopeOptions, rank);
  options.level = 99;
  Recorder recorder = open();
  RankscopeWhere where = at(6, "beyond the end");
  where.struct_size = offsetof(RankscopeWhere, microbatch);
  struct OldAttribute {
    uint32_t struct_size;
    int32_t type;
    const char* key;
    int64_t integer;
  };
  const std::array<OldAttribute, 2> attributes = {
      {{sizeof(OldAttribute), RANKSCOPE_VALUE_INTEGER, "a", 1}, {0, RANKSCOPE_VALUE_TEXT, "b", 2}}};
  auto scope = sized<RankscopeScope>();
  scope.attributes = reinterpret_cast<const RankscopeAttribute*>(attributes.data());
  scope.attribute_count = 2;
  rankscope_begin_scope(recorder.get(), &where, &scope);
  scope.struct_size = offsetof(RankscopeScope, attributes);
  rankscope_begin_scope(recorder.get(), &where, &scope);
  recorder.close(0);

  Contents contents = read();
  for (Record& record : contents.records) record.clear_time_ns();
  expect_message(contents.records.at(0), R"(id: 1 step: 6
      scope_begin { attributes: [{ key: "a" integer: 1 }, { key: "b" text: "" }] })");
  expect_message(contents.records.at(1), "id: 2 step: 6 scope_begin {}");
}

template <typename Struct>
struct Longer {
  explicit Longer(const Struct& value) : known(value) { known.struct_size = sizeof(Longer); }
  Struct known;
  std::array<int64_t, 3> later = {-1, -1, -1};
};

TEST_F(Abi, LongerStructsAreReadAsFarAsTheyAreKnown) {
  const std::array<float, 6> data = {1, 2, 3, 4, 5, 6};
  const std::array axes = {Longer(axis(RANKSCOPE_AXIS_ROW, 2, 3)),
                           Longer(axis(RANKSCOPE_AXIS_COLUMN, 3, 1))};
  Longer tensor(tensor_of(data.data(), RANKSCOPE_DTYPE_F32, {}));
  tensor.known.axes = &axes[0].known;
  tensor.known.axis_count = 2;
  const Longer where(at(6, "loss"));
  rankscope_tensor(Recorder(Longer(options).known).get(), &where.known, &tensor.known, nullptr);
  const Record record = read().records.at(0);
  EXPECT_EQ(record.site(), "loss");
  EXPECT_EQ(record.tensor().fingerprint().sum(), 21);
}

}  // namespace
}  // namespace rankscope::test
