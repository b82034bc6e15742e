# A day in the life of the shop, for `joiner simulate -f examples --timeline examples/timeline.yaml`.
apiVersion: joiner.sh/v1
kind: Timeline
events:
  - {at: 2h, every: 24h, job: {name: reports, pods: 12, cpu: 2, memory: 6Gi, for: 90m}}
  - {at: 7h, every: 24h, scale: {workload: shop/storefront, replicas: 40}}
  - {at: 9h, every: 24h, scale: {workload: shop/storefront, replicas: 90}}
  - {at: 11h, every: 24h, scale: {workload: shop/checkout, replicas: 24}}
  - {at: 13h, releaseImage: true}
  - {at: 15h, rollout: {workload: shop/checkout, memory: 2Gi}}
  - {at: 17h, every: 24h, scale: {workload: shop/storefront, replicas: 55}}
  - {at: 19h, every: 24h, scale: {workload: shop/checkout, replicas: 4}}
  - {at: 21h, every: 24h, scale: {workload: shop/storefront, replicas: 12}}
