// The layout of the parts of XLA's foreign function interface that we use, in versions 0.2 and 0.4.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ringreduce::ffi {

struct Error;

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};
constexpr int kMetadataExtension = 1;

struct Header {
  size_t struct_size;
  Extension* extension;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Span {
  const char* data;
  size_t size;
};

struct Buffer {
  Header header;
  int dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};

struct Buffers {
  Header header;
  int64_t size;
  int* kinds;
  Buffer** items;
};

struct Attributes {
  Header header;
  int64_t size;
  int* kinds;
  Span** names;
  Span** strings;
};

struct ErrorArguments {
  Header header;
  const char* message;
  int code;
};

struct StreamArguments {
  Header header;
  void* context;
  void* stream;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(ErrorArguments*);
  void* describe_error;
  void* destroy_error;
  Error* (*register_handler)(void*);
  Error* (*get_stream)(StreamArguments*);
};

struct Frame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

using Handler = Error*(Frame*);
constexpr int kExecuteStage = 3;

template <int kStages>
struct Registration {
  Header header;
  Span name;
  Span platform;
  Handler* handlers[kStages];
  uint32_t traits;
};

}  // namespace ringreduce::ffi
