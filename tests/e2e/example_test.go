//go:build e2e

package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"testing"
)

// The example is another program under another name, installed with our chart.
func TestExampleDriverSurvivesAnUninstall(t *testing.T) {
	const name, content = "download.csi.internal", "weights"
	n := useNode(t, refreshing)
	listener := n.listen()
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, content) }))
	}()
	base := "http://" + listener.Addr().String()

	d := n.installation("download", "kube-system", name)
	d.upgrade(imageArg(n.buildImage("../../examples/download")), n.policy(`url: [{pattern: "`+base+`/*", namespaces: ["*"]}]`))
	n.startPods(pod{name: "user", driver: name, volumes: map[string]string{
		"model": fmt.Sprintf(`readOnly: true, volumeAttributes: {url: "%s/small.bin", sha256: "%x"}`, base, sha256.Sum256([]byte(content))),
	}})
	d.uninstall()
	n.must(equal("the file", n.sh("user", "cat /model/small.bin"), content))
	n.deletePod("user")
	d.awaitNothingLeft()
}
