add_subdirectory(text)
add_subdirectory(trace)
add_subdirectory(dataset)
add_subdirectory(checkpoint)
