add_subdirectory(analysis)
add_subdirectory(profile)
add_subdirectory(report)
add_subdirectory(cli)
