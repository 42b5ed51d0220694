// An HTTP server on Go's standard library.
package main

import (
	"crypto/rand"
	"encoding/json"
	"log"
	"net/http"
	"runtime"
	"strconv"
)

func main() {
	token := rand.Text()
	http.HandleFunc("/square/{number}", func(response http.ResponseWriter, request *http.Request) {
		number, _ := strconv.Atoi(request.PathValue("number"))
		runtime.GC() // A collection stops every thread and walks the whole heap.
		json.NewEncoder(response).Encode(map[string]any{"square": number * number, "token": token})
	})
	log.Fatal(http.ListenAndServe(":8000", nil))
}
