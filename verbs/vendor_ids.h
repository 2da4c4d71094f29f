// The ids of vendors' own objects and methods.
#pragma once

#include "verbs/schema.h"

namespace rdmashim::verbs::vendor {

constexpr uint16_t V(uint16_t index) { return kVendor + index; }

// enum mlx5_ib_objects
inline constexpr uint16_t kMlx5Devx = V(0);
inline constexpr uint16_t kMlx5DevxObj = V(1);
inline constexpr uint16_t kMlx5DevxUmem = V(2);
inline constexpr uint16_t kMlx5FlowMatcher = V(3);
inline constexpr uint16_t kMlx5AsyncCmdFd = V(4);
inline constexpr uint16_t kMlx5AsyncEventFd = V(5);
inline constexpr uint16_t kMlx5Var = V(6);
inline constexpr uint16_t kMlx5Pp = V(7);
inline constexpr uint16_t kMlx5Uar = V(8);
inline constexpr uint16_t kMlx5SteeringAnchor = V(9);

// enum bnxt_re_objects
inline constexpr uint16_t kBnxtAllocPage = V(0);
inline constexpr uint16_t kBnxtNotifyDrv = V(1);
inline constexpr uint16_t kBnxtToggleMem = V(2);

// enum mlx5_ib_devx_methods and mlx5_ib_devx_obj_methods
inline constexpr Key kDevxOther = MethodKey(kMlx5Devx, V(0), RDMA_DRIVER_MLX5);
inline constexpr Key kDevxCreate = MethodKey(kMlx5DevxObj, V(0), RDMA_DRIVER_MLX5);
inline constexpr Key kDevxDestroy = MethodKey(kMlx5DevxObj, V(1), RDMA_DRIVER_MLX5);
inline constexpr Key kDevxModify = MethodKey(kMlx5DevxObj, V(2), RDMA_DRIVER_MLX5);
inline constexpr Key kDevxQuery = MethodKey(kMlx5DevxObj, V(3), RDMA_DRIVER_MLX5);
inline constexpr Key kDevxAsyncQuery = MethodKey(kMlx5DevxObj, V(4), RDMA_DRIVER_MLX5);

}  // namespace rdmashim::verbs::vendor
