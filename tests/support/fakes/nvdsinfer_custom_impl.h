// A fake of DeepStream's header, with only the names that a box parser uses, and a caller for ctypes.

#include <vector>

enum NvDsInferDataType { FLOAT, HALF };
struct NvDsInferDims { unsigned numElements; };
struct NvDsInferLayerInfo { NvDsInferDataType dataType; NvDsInferDims inferDims; const char* layerName; void* buffer; };
struct NvDsInferNetworkInfo { unsigned width, height; };
struct NvDsInferParseDetectionParams { std::vector<float> perClassPreclusterThreshold; };
struct NvDsInferObjectDetectionInfo { unsigned classId; float left, top, width, height, detectionConfidence; };

#define CHECK_CUSTOM_PARSE_FUNC_PROTOTYPE(parse)                                                         \
  extern "C" int fake_nvinfer(float* logits, float* boxes, const unsigned* sizes,                        \
                              NvDsInferObjectDetectionInfo* found) {                                     \
    std::vector<NvDsInferObjectDetectionInfo> objects;                                                   \
    if (!parse({{FLOAT, {sizes[1]}, "boxes", boxes}, {FLOAT, {sizes[0]}, "logits", logits}},             \
               {sizes[3], sizes[2]}, {std::vector<float>(sizes[4], 0.5f)}, objects)) return -1;          \
    std::copy(objects.begin(), objects.end(), found);                                                    \
    return objects.size();                                                                               \
  }
