//go:build e2e && soak

package e2e

import (
	"fmt"
	"testing"
)

func TestSoakManyPodsOutliveUpgradeAndUninstall(t *testing.T) {
	onProtectedNodes(t, func(n *node) {
		d := n.install()
		var pods []pod
		for i := range 30 {
			pods = append(pods, holder(fmt.Sprint("pod-", i)))
		}
		n.hold(pods...)
		d.upgrade(imageArg(n.nextImage()))
		n.must(equal("the number of adopted volumes", len(d.status().Volumes), 2*len(pods)))
		d.uninstall()
		n.control("restart-kubelet")
		for _, p := range pods {
			n.awaitDiskData(p.name)
		}
		n.kubectl("delete", "pods", "--all", "--timeout=1m")
		n.must(equal("the number of mounts", len(n.mounts("kubernetes.io~csi")), 0))
	})
}
