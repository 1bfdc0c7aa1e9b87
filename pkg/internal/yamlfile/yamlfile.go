// Package yamlfile reads YAML that people typed, within fixed limits.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"go.yaml.in/yaml/v3"
)

const (
	maxBytes = 1 << 20
	maxDepth = 64
	// maxValues counts an alias as all that it stands for.
	maxValues = 200_000
)

// Read returns the top value of each document that is not empty.
func Read(r io.Reader) ([]*yaml.Node, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxBytes {
		return nil, errors.New("the file is larger than the limit of 1 MiB")
	}
	var documents []*yaml.Node
	values := 0
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, err
		}
		if err := measure(&document, 0, &values); err != nil {
			return nil, err
		}
		if len(document.Content) == 1 && !IsNull(document.Content[0]) {
			documents = append(documents, document.Content[0])
		}
	}
}

func measure(node *yaml.Node, depth int, values *int) error {
	if *values++; *values > maxValues {
		return fmt.Errorf("line %d: the file has more than the limit of %d values, with aliases expanded", node.Line, maxValues)
	}
	if depth > maxDepth {
		return fmt.Errorf("line %d: nested deeper than the limit of %d levels", node.Line, maxDepth)
	}
	if node.Alias != nil {
		return measure(node.Alias, depth+1, values)
	}
	for _, child := range node.Content {
		if err := measure(child, depth+1, values); err != nil {
			return err
		}
	}
	return nil
}

// IsNull reports whether a value is empty, null or ~.
func IsNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }
