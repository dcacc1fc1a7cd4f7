// The part of TensorFlow's C API that we use, looked up at run time.
#pragma once

#include "call.h"

namespace ringreduce {

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct Construction;
struct Context;
struct Done;
struct Inference;
struct ShapeHandle;

struct StringView {
  const char* data;
  size_t size;
};

struct CApi {
  Library library;

  RINGREDUCE_IMPORT(Status*, TF_NewStatus);
  RINGREDUCE_IMPORT(void, TF_DeleteStatus, Status*);
  RINGREDUCE_IMPORT(void, TF_SetStatus, Status*, int, const char*);
  RINGREDUCE_IMPORT(int, TF_GetCode, Status*);
  RINGREDUCE_IMPORT(const char*, TF_Message, Status*);

  RINGREDUCE_IMPORT(OpBuilder*, TF_NewOpDefinitionBuilder, const char*);
  RINGREDUCE_IMPORT(void, TF_OpDefinitionBuilderAddAttr, OpBuilder*, const char*);
  RINGREDUCE_IMPORT(void, TF_OpDefinitionBuilderAddInput, OpBuilder*, const char*);
  RINGREDUCE_IMPORT(void, TF_OpDefinitionBuilderAddOutput, OpBuilder*, const char*);
  RINGREDUCE_IMPORT(void, TF_OpDefinitionBuilderSetIsStateful, OpBuilder*, bool);
  RINGREDUCE_IMPORT(void, TF_OpDefinitionBuilderSetShapeInferenceFunction, OpBuilder*,
                    void (*)(Inference*, Status*));
  RINGREDUCE_IMPORT(void, TF_RegisterOpDefinition, OpBuilder*, Status*);

  RINGREDUCE_IMPORT(ShapeHandle*, TF_NewShapeHandle);
  RINGREDUCE_IMPORT(void, TF_DeleteShapeHandle, ShapeHandle*);
  RINGREDUCE_IMPORT(int64_t, TF_ShapeInferenceContextNumInputs, Inference*);
  RINGREDUCE_IMPORT(void, TF_ShapeInferenceContextGetInput, Inference*, int, ShapeHandle*, Status*);
  RINGREDUCE_IMPORT(void, TF_ShapeInferenceContextSetOutput, Inference*, int, ShapeHandle*, Status*);
  RINGREDUCE_IMPORT(void, TF_ShapeInferenceContextSetUnknownShape, Inference*, Status*);

  RINGREDUCE_IMPORT(KernelBuilder*, TF_NewAsyncKernelBuilder, const char*, const char*,
                    void* (*)(Construction*), void (*)(void*, Context*, Done*), void (*)(void*));
  RINGREDUCE_IMPORT(void, TF_KernelBuilder_HostMemory, KernelBuilder*, const char*);
  RINGREDUCE_IMPORT(void, TF_RegisterKernelBuilder, const char*, KernelBuilder*, Status*);
  RINGREDUCE_IMPORT(StringView, TF_OpKernelConstruction_GetName, Construction*);
  RINGREDUCE_IMPORT(void, TF_OpKernelConstruction_GetAttrSize, Construction*, const char*, int32_t*, int32_t*,
                    Status*);
  RINGREDUCE_IMPORT(void, TF_OpKernelConstruction_GetAttrString, Construction*, const char*, char*, size_t,
                    Status*);
  RINGREDUCE_IMPORT(void, TF_OpKernelConstruction_Failure, Construction*, Status*);

  RINGREDUCE_IMPORT(int, TF_NumInputs, Context*);
  RINGREDUCE_IMPORT(int64_t, TF_GetIterId, Context*);
  RINGREDUCE_IMPORT(void, TF_GetInput, Context*, int, Tensor**, Status*);
  RINGREDUCE_IMPORT(Tensor*, TF_ForwardInputOrAllocateOutput, Context*, const int*, int, int, const int64_t*,
                    int, int*, Status*);
  RINGREDUCE_IMPORT(void, TF_OpKernelContext_Failure, Context*, Status*);
  RINGREDUCE_IMPORT(void, TF_RunAsyncOpKernelDoneCallback, Done*);

  RINGREDUCE_IMPORT(int, TF_TensorType, Tensor*);
  RINGREDUCE_IMPORT(int, TF_NumDims, Tensor*);
  RINGREDUCE_IMPORT(int64_t, TF_Dim, Tensor*, int);
  RINGREDUCE_IMPORT(void*, TF_TensorData, Tensor*);
  RINGREDUCE_IMPORT(void, TF_DeleteTensor, Tensor*);
};

}  // namespace ringreduce
