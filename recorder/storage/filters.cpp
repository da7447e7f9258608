#include "recorder/storage/filters.h"

#include <charconv>
#include <limits>

#include "recorder/storage/abi.h"

namespace rankscope::recorder {
namespace {

[[noreturn]] void refuse(std::string_view name, std::string_view text, std::string_view item,
                         std::string_view why) {
  std::string message = "bad " + std::string(name) + " filter \"" + std::string(text) + "\": ";
  message += item.empty() ? "an item is empty" : '"' + std::string(item) + "\" " + std::string(why);
  throw Failure(RANKSCOPE_ERROR_ARGUMENT, message);
}

bool take_number(std::string_view& text, int64_t& number) {
  if (text.empty() || text.front() == '-') return false;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return false;
  text.remove_prefix(static_cast<size_t>(end - text.data()));
  return true;
}

bool take_symbol(std::string_view& text, char symbol) {
  if (!text.starts_with(symbol)) return false;
  text.remove_prefix(1);
  return true;
}

// After a mismatch, only the latest star needs to take one more character.
bool glob_matches(std::string_view pattern, std::string_view text) {
  size_t at = 0;
  size_t star = std::string_view::npos;
  size_t star_text = 0;
  for (size_t position = 0; position < text.size();) {
    if (at < pattern.size() && pattern[at] == '*') {
      star = at++;
      star_text = position;
    } else if (at < pattern.size() && pattern[at] == text[position]) {
      ++at;
      ++position;
    } else if (star != std::string_view::npos) {
      at = star + 1;
      position = ++star_text;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at) == std::string_view::npos;
}

}  // namespace

NumberFilter::NumberFilter(std::string_view name, std::string_view text) {
  for_each_item(text, [&](std::string_view item) {
    std::string_view rest = item;
    Run run{.first = 0, .last = std::numeric_limits<int64_t>::max(), .every = 1};
    bool valid = take_number(rest, run.first);
    if (take_symbol(rest, '-')) {
      take_number(rest, run.last);
      if (take_symbol(rest, '/')) valid = valid && take_number(rest, run.every) && run.every > 0;
    } else {
      run.last = run.first;
    }
    if (!valid || !rest.empty()) refuse(name, text, item, "is not of the form 7, 2-5, 9- or 0-/10");
    if (run.last < run.first) refuse(name, text, item, "ends before it starts");
    runs_.push_back(run);
  });
}

SitePatterns::SitePatterns(std::string_view name, std::string_view text) {
  for_each_item(text, [&](std::string_view item) {
    // Someone who writes these expects a richer syntax, and would silently match nothing.
    if (item.empty() || item.find_first_of("?[]{}|\\^$ \t") != std::string_view::npos) {
      refuse(name, text, item, "is not a site: commas separate sites, and * is the only wildcard");
    }
    patterns_.emplace_back(item);
  });
}

bool SitePatterns::matches(const char* site) const {
  return std::ranges::any_of(patterns_, [site](const std::string& pattern) {
    return glob_matches(pattern, site == nullptr ? "" : site);
  });
}

}  // namespace rankscope::recorder
