// Finds the system's fonts through Fontconfig.
#include <fontconfig/fontconfig.h>
#include <imgui.h>
#include <unistd.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "viewer/gui/app/window.h"

namespace rankscope::gui {
namespace {

struct Face {
  std::string file;
  int index = 0;
};

std::string_view text_of(const FcPattern* font, const char* property) {
  FcChar8* text = nullptr;
  if (FcPatternGetString(font, property, 0, &text) != FcResultMatch) return {};
  return reinterpret_cast<const char*>(text);
}

// ImGui's rasteriser reads neither bitmaps, web fonts nor variable PostScript outlines.
bool is_readable(const FcPattern* font, int index) {
  const std::string_view file = text_of(font, FC_FILE);
  const std::string_view format = text_of(font, FC_FONTFORMAT);
  FcBool variable = FcFalse;
  FcPatternGetBool(font, FC_VARIABLE, 0, &variable);
  const bool fixed = variable == FcFalse && index >> 16 == 0 && file.find("-VF") == file.npos;
  return (format == "TrueType" || (format == "CFF" && fixed)) &&
         (file.ends_with(".ttf") || file.ends_with(".ttc") || file.ends_with(".otf")) &&
         access(std::string(file).c_str(), R_OK) == 0;
}

// The best match that has the letter.
std::optional<Face> find_face(const char* wish, char32_t letter) {
  const std::unique_ptr<FcPattern, decltype(&FcPatternDestroy)> pattern(
      FcNameParse(reinterpret_cast<const FcChar8*>(wish)), FcPatternDestroy);
  FcConfigSubstitute(nullptr, pattern.get(), FcMatchPattern);
  FcDefaultSubstitute(pattern.get());
  FcResult result = FcResultMatch;
  const std::unique_ptr<FcFontSet, decltype(&FcFontSetDestroy)> fonts(
      FcFontSort(nullptr, pattern.get(), FcFalse, nullptr, &result), FcFontSetDestroy);
  for (int i = 0; fonts && i < fonts->nfont; ++i) {
    const FcPattern* font = fonts->fonts[i];
    FcCharSet* letters = nullptr;
    int index = 0;
    FcPatternGetInteger(font, FC_INDEX, 0, &index);
    if (FcPatternGetCharSet(font, FC_CHARSET, 0, &letters) == FcResultMatch &&
        FcCharSetHasChar(letters, letter) == FcTrue && is_readable(font, index))
      return Face{std::string(text_of(font, FC_FILE)), index & 0xffff};
  }
  return std::nullopt;
}

bool add(const std::optional<Face>& face, bool merge) {
  if (!face) return false;
  ImFontConfig config;
  config.FontNo = face->index;
  config.MergeMode = merge;
  config.Flags |= ImFontFlags_NoLoadError;
  return ImGui::GetIO().Fonts->AddFontFromFileTTF(face->file.c_str(), 0, &config) != nullptr;
}

}  // namespace

void load_fonts() {
  const std::optional<Face> chinese = find_face("sans-serif:lang=zh-cn", U'\u4e2d');
  // DejaVu is on nearly every Linux machine, and tells 0 from O and 1 from l.
  for (const char* wish :
       {"DejaVu Sans,sans-serif", "DejaVu Sans,sans-serif:bold", "DejaVu Sans Mono,monospace"}) {
    if (!add(find_face(wish, U'a'), false)) ImGui::GetIO().Fonts->AddFontDefault();
    add(chinese, true);
  }
}

}  // namespace rankscope::gui
