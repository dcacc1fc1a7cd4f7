// Our ops and their one kernel. Each takes a list of tensors and a spec, and gives a list of tensors.
#include <functional>
#include <utility>

#include "c_api.h"

namespace ringreduce {
namespace {

const CApi* tf;
bool done_is_on_stack;

class OwnedStatus {
 public:
  OwnedStatus() = default;
  OwnedStatus(const OwnedStatus&) = delete;
  ~OwnedStatus() { tf->TF_DeleteStatus(status_); }
  operator Status*() const { return status_; }
  bool ok() const { return tf->TF_GetCode(status_) == kOk; }
  void check() const {
    if (!ok()) throw std::runtime_error(tf->TF_Message(status_));
  }

 private:
  Status* status_ = tf->TF_NewStatus();
};

struct Kernel {
  std::string spec;
  std::string node;
};

class KernelCall : public Call {
 public:
  KernelCall(const Kernel& kernel, Context* context, Done* done) : context_(context), done_(done) {
    spec = kernel.spec;
    node = kernel.node;
    iteration = tf->TF_GetIterId(context);
  }

  void read_inputs(bool same_shape) {
    Shape shape;
    for (int index = 0, count = tf->TF_NumInputs(context_); index < count; ++index) {
      Tensor* input;
      tf->TF_GetInput(context_, index, &input, status_);
      status_.check();
      shape.resize(tf->TF_NumDims(input));
      for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = tf->TF_Dim(input, axis);
      add_input(tf->TF_TensorType(input), shape, tf->TF_TensorData(input));
      tf->TF_DeleteTensor(input);  // Our reference would keep the result from reusing the memory.
      if (same_shape) targets.push_back(output(index, shape, true));
    }
  }

  uintptr_t allocate(size_t index, const Shape& shape) override { return output(index, shape, false); }

  void outlive_kernel() override {
    if (!done_is_on_stack) return;
    moved_done_ = std::exchange(*reinterpret_cast<std::function<void()>*>(done_), [] {});
    tf->TF_RunAsyncOpKernelDoneCallback(done_);
  }

  void conclude() override {
    if (code != kOk) {
      tf->TF_SetStatus(status_, code, message.c_str());
      tf->TF_OpKernelContext_Failure(context_, status_);
    }
    if (moved_done_) {
      std::exchange(moved_done_, nullptr)();
    } else {
      tf->TF_RunAsyncOpKernelDoneCallback(done_);
    }
  }

 private:
  uintptr_t output(int index, const Shape& shape, bool reuse_input) {
    int reused;
    Tensor* tensor = tf->TF_ForwardInputOrAllocateOutput(context_, &index, reuse_input, index, shape.data(),
                                                         shape.size(), &reused, status_);
    status_.check();
    void* data = tf->TF_TensorData(tensor);
    tf->TF_DeleteTensor(tensor);
    return reinterpret_cast<uintptr_t>(data);
  }

  Context* context_;
  Done* done_;
  std::function<void()> moved_done_;
  OwnedStatus status_;
};

void* create(Construction* construction) {
  OwnedStatus status;
  int32_t list_size, size = 0;
  tf->TF_OpKernelConstruction_GetAttrSize(construction, "spec", &list_size, &size, status);
  StringView node = tf->TF_OpKernelConstruction_GetName(construction);
  auto* kernel = new Kernel{std::string(size, ' '), std::string(node.data, node.size)};
  if (status.ok()) {
    tf->TF_OpKernelConstruction_GetAttrString(construction, "spec", kernel->spec.data(), size, status);
  }
  if (!status.ok()) tf->TF_OpKernelConstruction_Failure(construction, status);
  return kernel;
}

void destroy(void* kernel) { delete static_cast<Kernel*>(kernel); }

template <bool kSameShape>
void compute(void* kernel, Context* context, Done* done) {
  auto call = std::make_shared<KernelCall>(*static_cast<Kernel*>(kernel), context, done);
  try {
    call->read_inputs(kSameShape);
    if (!dispatch(call)) return;
  } catch (const std::exception& error) {
    call->code = kInternal;
    call->message = error.what();
  }
  call->conclude();
}

void infer_same_shapes(Inference* inference, Status* status) {
  ShapeHandle* shape = tf->TF_NewShapeHandle();
  for (int index = 0; index < tf->TF_ShapeInferenceContextNumInputs(inference); ++index) {
    tf->TF_ShapeInferenceContextGetInput(inference, index, shape, status);
    tf->TF_ShapeInferenceContextSetOutput(inference, index, shape, status);
  }
  tf->TF_DeleteShapeHandle(shape);
}

}  // namespace

void open_tensorflow(const std::string& path, bool on_stack) {
  tf = new CApi{Library(path)};
  done_is_on_stack = on_stack;
}

void register_op(const std::string& name, bool same_shape) {
  OwnedStatus status;
  OpBuilder* op = tf->TF_NewOpDefinitionBuilder(name.c_str());
  tf->TF_OpDefinitionBuilderAddInput(op, "inputs: Tin");
  tf->TF_OpDefinitionBuilderAddOutput(op, "outputs: Tout");
  for (const char* attribute : {"Tin: list(type) >= 0", "Tout: list(type)", "spec: string"}) {
    tf->TF_OpDefinitionBuilderAddAttr(op, attribute);
  }
  tf->TF_OpDefinitionBuilderSetIsStateful(op, true);
  tf->TF_OpDefinitionBuilderSetShapeInferenceFunction(
      op, same_shape ? infer_same_shapes : tf->TF_ShapeInferenceContextSetUnknownShape);
  tf->TF_RegisterOpDefinition(op, status);
  status.check();

  for (bool on_gpu : {false, true}) {
    const char* device = on_gpu ? "GPU" : "CPU";
    KernelBuilder* kernel = tf->TF_NewAsyncKernelBuilder(
        name.c_str(), device, create, same_shape ? compute<true> : compute<false>, destroy);
    // The C API gives no stream for the built-in GPU device, so TensorFlow copies to and from the host.
    // On the CPU, saying so would keep results from reusing their inputs' memory.
    if (on_gpu) {
      tf->TF_KernelBuilder_HostMemory(kernel, "inputs");
      tf->TF_KernelBuilder_HostMemory(kernel, "outputs");
    }
    tf->TF_RegisterKernelBuilder(name.c_str(), kernel, status);
    status.check();
  }
}

}  // namespace ringreduce
