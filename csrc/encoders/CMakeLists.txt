nanobind_add_module(_encoders NOMINSIZE NB_DOMAIN packweight binding.cpp nearest.cpp)
install(TARGETS _encoders LIBRARY DESTINATION packweight)
