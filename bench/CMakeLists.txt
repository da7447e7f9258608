add_subdirectory(fingerprint)
add_subdirectory(recorder)
add_subdirectory(kernels)
