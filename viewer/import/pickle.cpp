// Python's pickle machine, with only the instructions that build plain data.
#include <fmt/format.h>

#include <bit>
#include <unordered_map>

#include "formats/base/terminal.h"
#include "viewer/import/plain.h"

namespace rankscope::imports {
namespace {

using Type = Plain::Type;

constexpr size_t memo_entry_bytes = 48;

[[noreturn]] void malformed() { throw std::invalid_argument("the pickle is malformed"); }

class Machine {
 public:
  Machine(std::string_view bytes, PlainDocument& document) : rest_(bytes), document_(document) {}

  const Plain& run() {
    for (uint64_t code = number(1); code != '.'; code = number(1)) {
      if (!push_scalar(code) && !build(code) && !keep(code)) refuse(code);
    }
    return top();
  }

 private:
  std::string_view take(uint64_t size) {
    if (size > rest_.size()) throw std::invalid_argument("the pickle is cut short");
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }

  uint64_t number(size_t size) {
    uint64_t value = 0;
    const std::string_view bytes = take(size);
    for (size_t i = size; i-- > 0;) value = value << 8 | static_cast<uint8_t>(bytes[i]);
    return value;
  }

  Plain& push(Type type, std::string_view text = {}) {
    return *stack_.emplace_back(&document_.add(type, text));
  }

  Plain& top() {
    if (stack_.empty()) malformed();
    return *stack_.back();
  }

  void push_signed(uint64_t size) {
    // Nothing that a dump means is wider than 64 bits.
    if (size > 8) {
      take(size);
      push(Type::none);
      return;
    }
    const uint64_t spare = size == 0 ? 0 : 64 - 8 * size;
    const int64_t value = static_cast<int64_t>(number(size) << spare) >> spare;
    push(Type::integer).number = value;
  }

  void push_text(size_t length_bytes) { push(Type::text, take(number(length_bytes))); }

  bool push_scalar(uint64_t code) {
    switch (code) {
      case 'N':  // NONE
        push(Type::none);
        break;
      case 0x88:  // NEWTRUE
      case 0x89:  // NEWFALSE
        push(Type::integer).number = code == 0x88 ? 1 : 0;
        break;
      case 'K':  // BININT1
      case 'M':  // BININT2
        push(Type::integer).number = static_cast<int64_t>(number(code == 'K' ? 1 : 2));
        break;
      case 'J':  // BININT
        push_signed(4);
        break;
      case 0x8a:  // LONG1
      case 0x8b:  // LONG4
        push_signed(number(code == 0x8a ? 1 : 4));
        break;
      case 'G':  // BINFLOAT, big-endian
        push(Type::real).real = std::bit_cast<double>(__builtin_bswap64(number(8)));
        break;
      case 0x8c:  // SHORT_BINUNICODE
      case 'U':   // SHORT_BINSTRING
      case 'C':   // SHORT_BINBYTES
        push_text(1);
        break;
      case 'X':  // BINUNICODE
      case 'T':  // BINSTRING
      case 'B':  // BINBYTES
        push_text(4);
        break;
      case 0x8d:  // BINUNICODE8
      case 0x8e:  // BINBYTES8
        push_text(8);
        break;
      default:
        return false;
    }
    return true;
  }

  std::vector<const Plain*> pop(size_t count) {
    if (count > stack_.size()) malformed();
    std::vector<const Plain*> items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<const Plain*> pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) malformed();
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  void extend(Type type, const std::vector<const Plain*>& items) {
    if (top().type != type || (type == Type::dictionary && items.size() % 2 != 0)) malformed();
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  void gather(Type type, const std::vector<const Plain*>& items) {
    push(type);
    extend(type, items);
  }

  bool build(uint64_t code) {
    switch (code) {
      case '(':  // MARK
        document_.charge(Plain::link_bytes);
        marks_.push_back(stack_.size());
        break;
      case ']':  // EMPTY_LIST
      case ')':  // EMPTY_TUPLE
        push(Type::list);
        break;
      case '}':  // EMPTY_DICT
        push(Type::dictionary);
        break;
      case 0x85:  // TUPLE1
      case 0x86:  // TUPLE2
      case 0x87:  // TUPLE3
        gather(Type::list, pop(code - 0x84));
        break;
      case 't':  // TUPLE
      case 'l':  // LIST
      case 'd':  // DICT
        gather(code == 'd' ? Type::dictionary : Type::list, pop_to_mark());
        break;
      case 'a':  // APPEND
      case 'e':  // APPENDS
        extend(Type::list, code == 'a' ? pop(1) : pop_to_mark());
        break;
      case 's':  // SETITEM
      case 'u':  // SETITEMS
        extend(Type::dictionary, code == 's' ? pop(2) : pop_to_mark());
        break;
      default:
        return false;
    }
    return true;
  }

  bool keep(uint64_t code) {
    switch (code) {
      case 0x80:  // PROTO
      case 0x95:  // FRAME
        take(code == 0x80 ? 1 : 8);
        break;
      case 'q':     // BINPUT
      case 'r':     // LONG_BINPUT
      case 0x94: {  // MEMOIZE
        const uint64_t slot = code == 0x94 ? memo_.size() : number(code == 'q' ? 1 : 4);
        document_.charge(memo_entry_bytes);
        memo_[slot] = &top();
        break;
      }
      case 'h':    // BINGET
      case 'j': {  // LONG_BINGET
        const auto kept = memo_.find(number(code == 'h' ? 1 : 4));
        if (kept == memo_.end()) malformed();
        document_.charge(Plain::link_bytes);
        stack_.push_back(kept->second);
        break;
      }
      default:
        return false;
    }
    return true;
  }

  [[noreturn]] void refuse(uint64_t code) {
    // GLOBAL, INST, STACK_GLOBAL, EXT1, EXT2, EXT4, REDUCE, BUILD, OBJ, NEWOBJ, NEWOBJ_EX and the
    // two persistent ids.
    constexpr std::string_view code_instructions = "ci\x93\x82\x83\x84Rbo\x81\x92PQ";
    if (code_instructions.find(static_cast<char>(code)) == std::string_view::npos)
      throw std::invalid_argument(
          fmt::format("the pickle has the unknown instruction {:#x}", code));
    std::string name;
    if (code == 'c' || code == 'i') {
      const size_t split = std::min(rest_.find('\n'), rest_.size());
      name = rest_.substr(0, rest_.find('\n', split + 1));
      if (split < name.size()) name[split] = '.';
    } else if (code == 0x93 && stack_.size() >= 2) {
      name = stack_[stack_.size() - 2]->text + "." + top().text;
    }
    throw Refused(fmt::format(
        "the pickle names code{}, which a Flight Recorder dump never does. Nothing was run",
        name.empty() ? "" : " (" + text::excerpt(name) + ")"));
  }

  std::string_view rest_;
  PlainDocument& document_;
  std::vector<Plain*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint64_t, Plain*> memo_;
};

}  // namespace

bool starts_pickle(std::string_view bytes) {
  return bytes.size() >= 2 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5;
}

const Plain& read_pickle(std::string_view bytes, PlainDocument& document) {
  return Machine(bytes, document).run();
}

}  // namespace rankscope::imports
