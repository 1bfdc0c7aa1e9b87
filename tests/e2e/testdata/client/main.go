// Client stays connected to the socket in a share, as a SPIFFE workload does,
// and prints what the server says.
package main

import (
	"io"
	"net"
	"os"
	"time"
)

func main() {
	for ; ; time.Sleep(100 * time.Millisecond) {
		if conn, err := net.Dial("unix", "/spiffe/api.sock"); err == nil {
			_, _ = io.Copy(os.Stdout, conn)
			_ = conn.Close()
		}
	}
}
