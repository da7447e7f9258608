# Drawing code compiles much faster at -O1, and the heavy work is in the layers below.
add_library(rankscope_gui_settings INTERFACE)
target_link_libraries(rankscope_gui_settings INTERFACE
  rankscope_settings fmt::fmt imgui::imgui implot::implot)
target_compile_options(rankscope_gui_settings INTERFACE $<$<CONFIG:Release>:-O1>)

# Everything that is drawn. It needs an ImGui context, but no window.
add_library(rankscope_gui STATIC
  app/app.cpp app/bars.cpp app/commands.cpp app/open_dialog.cpp app/workspace.cpp
  panes/backends_pane.cpp panes/common.cpp panes/diff_pane.cpp panes/diff_plot.cpp
  panes/findings_pane.cpp panes/inspector_heat_map.cpp panes/inspector_pane.cpp
  panes/inspector_strip.cpp panes/inspector_views.cpp panes/launches_pane.cpp panes/plots_pane.cpp
  panes/profile_pane.cpp panes/rank_map_pane.cpp panes/replay_bar.cpp panes/rerun_pane.cpp
  panes/timeline_chart.cpp panes/timeline_paint.cpp panes/timeline_pane.cpp
  panes/timeline_replay.cpp
  widgets/probe.cpp widgets/table_view.cpp widgets/theme.cpp widgets/widgets.cpp)
target_link_libraries(rankscope_gui
  PUBLIC rankscope_gui_settings rankscope_gui_state
  PRIVATE rankscope_inspect rankscope_timeline)

add_executable(rankscope-view
  app/fonts.cpp app/main.cpp app/options.cpp app/probe_file.cpp app/window.cpp)
target_link_libraries(rankscope-view
  PRIVATE rankscope_gui CLI11::CLI11 glfw OpenGL::GL Fontconfig::Fontconfig PNG::PNG)
install(TARGETS rankscope-view)
