// A fake of DeepStream's header, with only the names that a box parser uses, and callers for ctypes.

#include <algorithm>
#include <vector>

enum NvDsInferDataType { FLOAT, HALF, INT8, INT32, INT64 };
struct NvDsInferDims { unsigned numElements; };
struct NvDsInferLayerInfo { NvDsInferDataType dataType; NvDsInferDims inferDims; const char* layerName; void* buffer; };
struct NvDsInferNetworkInfo { unsigned width, height; };
struct NvDsInferParseDetectionParams { std::vector<float> perClassPreclusterThreshold; };
struct NvDsInferObjectDetectionInfo { unsigned classId; float left, top, width, height, detectionConfidence; };

using Layers = std::vector<NvDsInferLayerInfo>;
using Objects = std::vector<NvDsInferObjectDetectionInfo>;

extern "C" bool vitexport_parse_boxes(const Layers&, const NvDsInferNetworkInfo&, const NvDsInferParseDetectionParams&, Objects&);
extern "C" bool NvDsInferInitializeInputLayers(const Layers&, const NvDsInferNetworkInfo&, unsigned);
#define CHECK_CUSTOM_PARSE_FUNC_PROTOTYPE(parse)

// `sizes` has the lengths of the logits or scores and of the boxes, the height, the width and the classes.
static int parsed(const Layers& layers, const unsigned* sizes, NvDsInferObjectDetectionInfo* found) {
  Objects objects;
  if (!vitexport_parse_boxes(layers, {sizes[3], sizes[2]}, {std::vector<float>(sizes[4], 0.5f)}, objects)) return -1;
  std::copy(objects.begin(), objects.end(), found);
  return objects.size();
}

extern "C" int fake_nvinfer(float* logits, float* boxes, const unsigned* sizes, NvDsInferObjectDetectionInfo* found) {
  return parsed({{FLOAT, {sizes[1]}, "boxes", boxes}, {FLOAT, {sizes[0]}, "logits", logits}}, sizes, found);
}

extern "C" int fake_ranked_nvinfer(float* scores, float* boxes, const unsigned* sizes,
                                   NvDsInferObjectDetectionInfo* found, void* labels) {
  return parsed({{INT64, {sizes[0]}, "labels", labels}, {FLOAT, {sizes[1]}, "boxes", boxes},
                 {FLOAT, {sizes[0]}, "scores", scores}}, sizes, found);
}

extern "C" int fake_inputs(void* values, const unsigned* sizes, unsigned batch) {
  return NvDsInferInitializeInputLayers({{INT64, {2}, "orig_target_sizes", values}}, {sizes[3], sizes[2]}, batch);
}
