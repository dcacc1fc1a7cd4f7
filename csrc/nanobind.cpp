// nanobind's runtime, included here because setuptools takes no sources from outside the project.
#include <nb_combined.cpp>
