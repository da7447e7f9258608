add_subdirectory(base)
add_subdirectory(trace)
add_subdirectory(dataset)
add_subdirectory(checkpoint)
