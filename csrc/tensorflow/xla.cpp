// The same calls from code that XLA has compiled. The last argument and result are a token that orders them.
#include "call.h"
#include "ffi.h"

namespace ringreduce {
namespace {

Shape shape_of(const ffi::Buffer& buffer) { return Shape(buffer.dims, buffer.dims + buffer.rank); }

class CompiledCall : public Call {
 public:
  explicit CompiledCall(const ffi::Frame& frame) : frame_(frame) {
    compiled = true;
    spec.assign(frame.attributes.strings[0]->data, frame.attributes.strings[0]->size);
    for (int64_t index = 0; index + 1 < frame.arguments.size; ++index) {
      const ffi::Buffer& input = *frame.arguments.items[index];
      add_input(input.dtype, shape_of(input), input.data);
    }
    for (int64_t index = 0; index + 1 < frame.results.size; ++index) {
      targets.push_back(reinterpret_cast<uintptr_t>(frame.results.items[index]->data));
    }
  }

  uintptr_t allocate(size_t index, const Shape& shape) override {
    return shape == shape_of(*frame_.results.items[index]) ? targets.at(index) : 0;
  }

 private:
  const ffi::Frame& frame_;
};

struct Cuda {
  Library library{"libcuda.so.1"};
  RINGREDUCE_IMPORT(int, cuMemcpyDtoHAsync_v2, void*, void*, size_t, void*);
  RINGREDUCE_IMPORT(int, cuMemcpyHtoDAsync_v2, void*, void*, size_t, void*);
  RINGREDUCE_IMPORT(int, cuStreamSynchronize, void*);
};

void check_cuda(int status) {
  if (status)
    throw std::runtime_error("a copy between GPU and host gave CUDA error " + std::to_string(status));
}

size_t bytes_in(const ffi::Buffer& buffer) {
  // By XLA's number: bool, signed, unsigned, floats, then complex64 (15), bfloat16 and complex128 (18).
  static constexpr size_t kSizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 8, 2, 0, 16};
  size_t size = kSizes[buffer.dtype];
  for (int64_t length : shape_of(buffer)) size *= length;
  return size;
}

// Runs a call whose buffers are on a GPU on copies in host memory.
void dispatch_through_host(const std::shared_ptr<Call>& call, const ffi::Frame& frame) {
  static const Cuda cuda;
  ffi::StreamArguments found{{sizeof found, nullptr}, frame.context, nullptr};
  if (frame.api->get_stream(&found)) throw std::runtime_error("XLA gave no CUDA stream");
  std::vector<std::unique_ptr<char[]>> copies;
  auto replace = [&](uintptr_t& address, const ffi::Buffer& buffer) {
    char* copy = copies.emplace_back(new char[bytes_in(buffer)]).get();
    address = reinterpret_cast<uintptr_t>(copy);
    return copy;
  };
  for (size_t index = 0; index < call->sources.size(); ++index) {
    const ffi::Buffer& input = *frame.arguments.items[index];
    char* copy = replace(call->sources[index], input);
    check_cuda(cuda.cuMemcpyDtoHAsync_v2(copy, input.data, bytes_in(input), found.stream));
  }
  for (size_t index = 0; index < call->targets.size(); ++index) {
    replace(call->targets[index], *frame.results.items[index]);
  }
  check_cuda(cuda.cuStreamSynchronize(found.stream));
  dispatch(call);
  for (size_t index = 0; index < call->targets.size(); ++index) {
    const ffi::Buffer& result = *frame.results.items[index];
    void* copy = reinterpret_cast<void*>(call->targets[index]);
    check_cuda(cuda.cuMemcpyHtoDAsync_v2(result.data, copy, bytes_in(result), found.stream));
  }
  check_cuda(cuda.cuStreamSynchronize(found.stream));
}

template <bool kOnGpu>
ffi::Error* handle(ffi::Frame* frame) {
  ffi::Extension* extension = frame->header.extension;
  if (extension && extension->type == ffi::kMetadataExtension) {
    ffi::Metadata& metadata = *reinterpret_cast<ffi::MetadataExtension*>(extension)->metadata;
    metadata.version = frame->api->version;
    metadata.traits = 0;
    return nullptr;
  }
  auto call = std::make_shared<CompiledCall>(*frame);
  try {
    kOnGpu ? dispatch_through_host(call, *frame) : void(dispatch(call));
  } catch (const std::exception& error) {
    call->code = kInternal;
    call->message = error.what();
  }
  if (call->code == kOk) return nullptr;
  ffi::ErrorArguments error{{sizeof error, nullptr}, call->message.c_str(), call->code};
  return frame->api->create_error(&error);
}

template <int kStages>
void add_handler(const ffi::Api& api, const std::string& target, const std::string& platform,
                 ffi::Handler* handler) {
  ffi::Registration<kStages> entry{
      {sizeof entry, nullptr}, {target.data(), target.size()}, {platform.data(), platform.size()}, {}, 0};
  entry.handlers[ffi::kExecuteStage] = handler;
  if (api.register_handler(&entry)) throw std::runtime_error("XLA refused our handler for " + platform);
}

}  // namespace

void register_with_xla(const std::string& path, const std::string& target) {
  auto get_api = reinterpret_cast<const ffi::Api* (*)()>(Library(path).find("_ZN3xla3ffi12GetXlaFfiApiEv"));
  const ffi::Api& api = *get_api();
  const ffi::Version& version = api.version;
  if (version.major != 0 || (version.minor != 2 && version.minor != 4)) {
    throw std::runtime_error("its XLA has version " + std::to_string(version.major) + "." +
                             std::to_string(version.minor) + " of the FFI, not 0.2 or 0.4");
  }
  auto add = version.minor == 2 ? add_handler<4> : add_handler<5>;
  add(api, target, "Host", handle<false>);
  add(api, target, "CUDA", handle<true>);
}

}  // namespace ringreduce
