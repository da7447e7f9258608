add_subdirectory(analysis)
add_subdirectory(report)
add_subdirectory(cli)
