add_subdirectory(fingerprint)
add_subdirectory(recorder)
add_subdirectory(kernels)
add_subdirectory(viewer)
