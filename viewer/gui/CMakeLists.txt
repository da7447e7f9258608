# Drawing code compiles much faster at -O1, and the heavy work is in the layers below.
add_library(rankscope_gui_settings INTERFACE)
target_link_libraries(rankscope_gui_settings INTERFACE
  rankscope_settings fmt::fmt imgui::imgui implot::implot)
target_compile_options(rankscope_gui_settings INTERFACE $<$<CONFIG:Release>:-O1>)

add_library(rankscope_gui_timeline OBJECT
  timeline_chart.cpp timeline_paint.cpp timeline_pane.cpp timeline_replay.cpp)
target_link_libraries(rankscope_gui_timeline PUBLIC rankscope_gui_settings rankscope_timeline)

add_library(rankscope_gui_inspect OBJECT diff_pane.cpp diff_plot.cpp inspector_common.cpp
  inspector_heat_map.cpp inspector_pane.cpp inspector_strip.cpp inspector_views.cpp)
target_link_libraries(rankscope_gui_inspect PUBLIC rankscope_gui_settings rankscope_inspect)

# The viewer's state, which needs neither ImGui nor a window.
add_library(rankscope_gui_state STATIC
  jobs.cpp profile_tables.cpp rank_layout.cpp rerun.cpp state.cpp table.cpp
  app/loader.cpp app/opening.cpp app/settings.cpp)
target_link_libraries(rankscope_gui_state
  PUBLIC rankscope_import rankscope_report rankscope_tables Threads::Threads)
target_compile_options(rankscope_gui_state PRIVATE $<$<CONFIG:Release>:-O1>)

# Everything that is drawn. It needs an ImGui context, but no window.
add_library(rankscope_gui STATIC
  backends_pane.cpp findings_pane.cpp launches_pane.cpp plots_pane.cpp probe.cpp profile_pane.cpp
  rank_map_pane.cpp replay_bar.cpp rerun_pane.cpp table_view.cpp theme.cpp widgets.cpp
  app/app.cpp app/bars.cpp app/commands.cpp app/open_dialog.cpp app/workspace.cpp)
target_link_libraries(rankscope_gui
  PUBLIC rankscope_gui_settings rankscope_gui_state
  PRIVATE rankscope_gui_inspect rankscope_gui_timeline)

add_executable(rankscope-view
  app/fonts.cpp app/main.cpp app/options.cpp app/probe_file.cpp app/window.cpp)
target_link_libraries(rankscope-view
  PRIVATE rankscope_gui CLI11::CLI11 glfw OpenGL::GL Fontconfig::Fontconfig PNG::PNG)
install(TARGETS rankscope-view)
